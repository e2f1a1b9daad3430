"""A YAML file that remembers where each value stood, so that errors can point at it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import TypeAdapter, ValidationError

from conformance.errors import UsageError, unknown

Location = tuple[str | int, ...]
Parsed = TypeVar("Parsed")

_MOST_NODES = 200_000
_EXPECTED = {
    "dict_type": "a mapping of keys to values",
    "model_type": "a mapping of keys to values",
    "list_type": "a list",
    "string_type": "text",
}


class UnknownKeyError(ValueError):
    """Raised by a model, to have the error placed at the key rather than at its mapping."""

    def __init__(self, key: Any, valid: Iterable[str]) -> None:
        super().__init__(unknown("key", key, valid))
        self.key = key


@dataclass
class Document:
    name: str
    data: Any = None
    lines: dict[Location, int] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> "Document":
        try:
            return cls.parse(str(path), path.read_bytes())
        except OSError as error:
            raise UsageError(f"{path}: cannot read it: {error.strerror}") from None

    @classmethod
    def parse(cls, name: str, content: bytes | str) -> "Document":
        document = cls(name)
        try:
            loader = yaml.SafeLoader(content)
            if root := loader.get_single_node():
                document._index(root, ())
                document.data = loader.construct_document(root)
        except yaml.MarkedYAMLError as error:
            mark = error.problem_mark
            place = f"{name}:{mark.line + 1}:{mark.column + 1}" if mark else name
            start = f" ({error.context}, from line {error.context_mark.line + 1})" if error.context_mark else ""
            raise UsageError(f"{place}: broken YAML: {error.problem}{start}") from None
        except (yaml.YAMLError, ValueError) as error:
            raise UsageError(f"{name}: broken YAML: {str(error).splitlines()[0]}") from None
        except RecursionError:
            raise UsageError(f"{name}: broken YAML: it nests without end; does an alias contain itself?") from None
        return document

    def place(self, location: Location) -> str:
        known = location
        while known and known not in self.lines:
            known = known[:-1]
        line = f":{self.lines[known]}" if known in self.lines else ""
        path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in known).lstrip(".")
        return f"{self.name}{line}" + (f": {path}" if path else "")

    def error(self, location: Location, message: str) -> UsageError:
        return UsageError(f"{self.place(location)}: {message}")

    def validate(self, kind: type[Parsed], empty: object) -> Parsed:
        try:
            return TypeAdapter(kind).validate_python(empty if self.data is None else self.data)
        except ValidationError as invalid:
            first = invalid.errors()[0]
        location, cause = first["loc"], first.get("ctx", {}).get("error")
        if isinstance(cause, UnknownKeyError):
            raise self.error((*location, str(cause.key)), str(cause))
        if first["type"] == "missing":
            raise self.error(location[:-1], f"the key {location[-1]!r} is missing")
        if first["type"] in _EXPECTED:
            raise self.error(location, f"expected {_EXPECTED[first['type']]}, got {first['input']!r:.80}")
        raise self.error(location, str(cause) if cause else f"{first['msg']}, got {first['input']!r:.80}")

    def _index(self, node: yaml.Node, location: Location) -> None:
        self.lines.setdefault(location, node.start_mark.line + 1)
        if len(self.lines) > _MOST_NODES:
            raise UsageError(f"{self.name}: it expands to over {_MOST_NODES:,} values; look for a runaway alias")
        if isinstance(node, yaml.SequenceNode):
            for index, item in enumerate(node.value):
                self._index(item, (*location, index))
        elif isinstance(node, yaml.MappingNode):
            for key, value in node.value:
                inner, line = (*location, key.value if isinstance(key.value, str) else "?"), key.start_mark.line + 1
                if inner in self.lines:
                    raise UsageError(
                        f"{self.name}:{line}: duplicate key {inner[-1]!r}, first on line {self.lines[inner]}"
                    )
                self.lines[inner] = line
                self._index(value, inner)
