"""Adding to a YAML file that a person keeps. Only text is inserted, so comments and layout stay as they are."""

import textwrap
from pathlib import Path
from typing import Any

import yaml

from conformance.errors import UsageError
from conformance.matrix.document import Document


def appended(path: Path, more: list[Any] | dict[str, Any]) -> bytes:
    """The file's content, with `more` at the end of its top-level list or mapping."""
    content = path.read_bytes() if path.exists() else b""
    before: Any = Document.parse(str(path), content).data or type(more)()
    loader = yaml.SafeLoader(content)
    root, text = loader.get_single_node(), content.decode(encoding := str(loader.encoding))
    if isinstance(root, yaml.CollectionNode) and root.flow_style:
        at = root.start_mark.index + 1 if not root.value else _end_of(root.value[-1])
        items = _dump(more, flow=True).strip()[1:-1]
        addition = f",\n  {items}" if root.value else items
    else:
        at = root.end_mark.index if isinstance(root, yaml.CollectionNode) else len(text)
        blocks = [_dump([item], flow=None) for item in more] if isinstance(more, list) else [_dump(more, flow=False)]
        indent = root.start_mark.column if isinstance(root, yaml.CollectionNode) else 0
        addition = "\n" * (text[:at][-1:] not in ("", "\n")) + textwrap.indent("\n".join(blocks), " " * indent)
    addition = addition.replace("\n", "\r\n" if "\r\n" in text else "\n")
    edited = (text[:at] + addition + text[at:]).encode(encoding)
    expected = [*before, *more] if isinstance(more, list) else {**before, **more}
    try:
        if Document.parse(str(path), edited).data == expected:
            return edited
    except UsageError:
        pass
    raise UsageError(f"{path}: its layout leaves no safe place to add this, so add it by hand:\n{_dump(more, None)}")


def _end_of(item: Any) -> int:
    return int((item[1] if isinstance(item, tuple) else item).end_mark.index)


def _dump(value: object, flow: bool | None) -> str:
    return yaml.safe_dump(value, default_flow_style=flow, sort_keys=False, allow_unicode=True, width=110)
