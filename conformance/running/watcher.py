"""What a worker's verdicts rest on, noted so that it can be looked at again later."""

import contextlib
import hashlib
import json
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from conformance.spec.cell import Source

ABSENT = "absent"
_LARGEST_HASHED = 2**25  # bytes
_read_link = os.readlink


def signature(name: str) -> str:
    """A hash of the file, or for a large one its stamp."""
    with contextlib.suppress(OSError, ValueError):
        if (path := Path(name)).is_file():
            small = path.stat().st_size <= _LARGEST_HASHED
            return hashlib.sha256(path.read_bytes()).hexdigest()[:16] if small else stamp(name)
    return ABSENT


def stamp(name: str) -> str:
    with contextlib.suppress(OSError):
        status = Path(name).stat()
        return f"{status.st_size} {status.st_mtime_ns}"
    return ABSENT


def libraries() -> set[str]:
    with contextlib.suppress(OSError):
        mappings = Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines()
        return {line[line.index("/") :] for line in mappings if " r-xp " in line and "/" in line}
    return set()


def _link_target(name: str) -> str:
    with contextlib.suppress(OSError):
        return _read_link(name)
    return ABSENT


def _module_file(name: str, *folders: str) -> str:
    """Where importing would find it. Its last part alone is looked up, which needs no parent to be imported."""
    spec = PathFinder.find_spec(name.rpartition(".")[2], folders)
    return ABSENT if spec is None else spec.origin or "a namespace package"


# A question is a JSON list of one of these kinds and its arguments.
_ANSWERS: dict[str, Callable[..., str]] = {"file": signature, "link": _link_target, "module": _module_file}


def answer(question: str) -> str:
    kind, *arguments = json.loads(question)
    return _ANSWERS[kind](*arguments)


def subject(question: str) -> str:
    kind, name, *_ = json.loads(question)
    return f"the {kind} {name}"


def portable(answers: Mapping[str, str], roots: Sequence[Path]) -> set[tuple[str, str]]:
    """What another machine's copy of the project must agree with: modules by name, and files by relative path."""
    found = set()
    for question, answered in answers.items():
        kind, name, *_ = json.loads(question)
        if kind == "module":
            # A module that the worker wrote itself has no answer as a file.
            found.add((name, answers.get(_question("file", answered)) if Path(answered).is_absolute() else answered))
        elif kind == "file":
            inside = [Path(name).relative_to(root) for root in roots if Path(name).is_relative_to(root)]
            # Hidden folders hold caches and environments.
            found |= {(str(path), answered) for path in inside[:1] if not any(p.startswith(".") for p in path.parts)}
    return {(name, content.split()[0]) for name, content in found if content}  # less a stamp's time


def _question(*parts: str) -> str:
    return json.dumps(parts)


class Watcher:
    """Notes each file that this process goes on to read, each link that it resolves and each module that it seeks."""

    def __init__(self, scratch: Path) -> None:
        self._ignored = ("<", "/proc/", "/sys/", "/dev/", f"{scratch}/")
        self._preloaded = libraries()
        self._answers: dict[str, str] = {}
        self._written: set[str] = set()
        sys.addaudithook(self._audit)
        sys.meta_path.insert(0, self)
        os.readlink = self._readlink  # resolving a path raises no audit event

    def answers(self) -> dict[str, str]:
        for library in libraries() - self._preloaded:
            self._note_path("file", library)
        return {question: found for question, found in self._answers.items() if question not in self._written}

    def note_packages_around(self, source: Source) -> None:
        """A file is imported as a part of them, so one that appears changes what runs."""
        if source.module.endswith(".py"):
            for folder in Path(source.folder, source.module).resolve().parents:
                self._note_path("file", folder / "__init__.py")
                if not (folder / "__init__.py").exists():
                    return

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> None:
        """As the first of Python's finders it hears of every import, also of those that fail. It finds nothing."""
        with contextlib.suppress(OSError):
            folders = [str(Path(each).absolute()) for each in path or sys.path if isinstance(each, str)]
            if Path(found := self._note(_question("module", name, *folders))).is_absolute():
                self._note_path("file", found)

    def _readlink(self, path: Any, **options: Any) -> Any:
        self._note_path("link", path)
        return _read_link(path, **options)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "exec":
            self._note_path("file", getattr(arguments[0], "co_filename", None))
        elif event == "open":
            self._note_path("file", arguments[0], written=bool(arguments[2] & (os.O_WRONLY | os.O_RDWR)))
        elif event == "ctypes.dlopen":
            self._note_path("file", arguments[0])

    def _note_path(self, kind: str, path: object, *, written: bool = False) -> None:
        name = os.fsdecode(path) if isinstance(path, str | bytes | os.PathLike) else None
        if name is None or name.startswith(self._ignored) or "__pycache__" in name:
            return
        with contextlib.suppress(OSError):
            name = str(Path(name).absolute())
        (self._written.add if written else self._note)(_question(kind, name))

    def _note(self, question: str) -> str:
        if question not in self._answers:
            self._answers[question] = ABSENT  # reading a file for its signature comes back here
            self._answers[question] = answer(question)
        return self._answers[question]
