"""Taking this machine's paths, host name and user name out of text that may be published."""

import contextlib
import functools
import getpass
import re
import socket
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from conformance.results.model import CellResult

_PATH_START = r"(?:(?<![\w/.<>~)\]}…*-])(?<!:(?=//))|(?<=file://)|(?<=-[IL])|(?<=-isystem))"
_ABSOLUTE_PATH = re.compile(rf"{_PATH_START}/(?:[\w.@+-]+/)+(?=[\w.@+-])")
# Names that identify nobody, and that messages use as words.
_COMMON_NAMES = {"admin", "cpu", "cuda", "default", "gpu", "localhost", "root", "runner", "test", "torch", "user"}


def anonymous(text: str, folders: Iterable[str] = ()) -> str:
    """A path becomes relative to the nearest of `folders`, the working folder and sys.path, or else a bare name."""
    if "/" in text:
        roots = {root.rstrip("/"): "" for root in (*folders, str(Path.cwd()), *sys.path) if root.startswith("/")}
        with contextlib.suppress(RuntimeError):
            roots.setdefault(str(Path.home()).rstrip("/"), "~/")
        for root in sorted((root for root in roots if root and root in text), key=len, reverse=True):
            text = re.sub(rf"{_PATH_START}{re.escape(root)}/", roots[root], text)
            text = re.sub(rf"{_PATH_START}{re.escape(root)}(?![\w.@+-])", roots[root][:1] or ".", text)
        text = _ABSOLUTE_PATH.sub("…/", text)
    for name, placeholder in _own_names().items():
        if name in text:
            text = re.sub(rf"(?<!\w){re.escape(name)}(?!\w)", placeholder, text)
    return text


def anonymise(cell: CellResult, folders: Sequence[str] = ()) -> CellResult:
    """In place, in the fields that quote a kernel or the system."""
    failures = [failure for _, failure in cell.failures()]
    exceptions = [cell.refusal, *(skip.refusal for skip in cell.skips), *(failure.raised for failure in failures)]
    for record in (cell, *cell.skips, *cell.not_timed, *failures, *filter(None, exceptions)):
        for field in ("reason", "message", "detail", "remark", "text"):
            if isinstance(text := vars(record).get(field), str):
                setattr(record, field, anonymous(text, folders))
    return cell


@functools.cache
def _own_names() -> dict[str, str]:
    host = socket.gethostname()
    names = {host: "<host>", host.partition(".")[0]: "<host>"}
    with contextlib.suppress(KeyError, OSError):
        names[getpass.getuser()] = "<user>"
    return {name: mask for name, mask in names.items() if len(name) > 1 and name.lower() not in _COMMON_NAMES}
