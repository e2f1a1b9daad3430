"""What the user's code called, when an error comes from deep inside a library."""

import sys
import traceback
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch

from conformance import errors

_NOT_THE_USERS = (*(f"{Path(each.__file__ or '').parent}/" for each in (errors, torch)), "<workaround", "<keep_in")


class LibraryFunction(NamedTuple):
    name: str  # its shortest
    holders: list[tuple[dict[str, Any], str]]


def frames_of(error: Exception) -> list[tuple[FrameType, int]]:
    """Those outside torch and the suite, outermost first, with their lines."""
    frames = traceback.walk_tb(error.__traceback__)
    return [(frame, line) for frame, line in frames if not frame.f_code.co_filename.startswith(_NOT_THE_USERS)]


def library_function(error: Exception, own_package: str) -> LibraryFunction | None:
    """The function through which a module's code entered the package that raised, if that is another than its own."""
    frames = [frame for frame, _ in frames_of(error)]
    if not frames or (package := _package(frames[-1])) == own_package:
        return None
    entered = max((index + 1 for index, frame in enumerate(frames) if _package(frame) != package), default=0)
    named = (frame.f_globals.get(frame.f_code.co_name) for frame in frames[entered:])
    if not entered or (function := next(filter(callable, named), None)) is None:
        return None
    modules = {name: vars(each) for name, each in list(sys.modules.items()) if name.partition(".")[0] == package}
    places = {
        f"{name}.{key}": (namespace, key)
        for name, namespace in modules.items()
        for key in _names_of(function, namespace)
    }
    caller = frames[entered - 1].f_globals
    holders = [*places.values(), *((caller, key) for key in _names_of(function, caller))]
    return LibraryFunction(min(places, key=len), holders) if places else None


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]


def _names_of(function: object, namespace: dict[str, Any]) -> list[str]:
    return [key for key, value in namespace.items() if value is function]
