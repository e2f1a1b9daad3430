"""The user's code on the stack: where it calls a torch function, and where it enters a library that raises."""

import inspect
import itertools
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from conformance import errors
from conformance.loading import package_of

_THE_SUITES = (f"{Path(errors.__file__).parent}/", "<workaround", "<keep_in")
_NOT_THE_USERS = (*_THE_SUITES, f"{Path(torch.__file__).parent}/")


class LibraryFunction(NamedTuple):
    name: str  # its shortest
    holders: list[tuple[dict[str, Any], str]]


def frames_of(error: Exception) -> list[tuple[FrameType, int]]:
    """Those outside torch and the suite, outermost first, with their lines."""
    frames = traceback.walk_tb(error.__traceback__)
    return [(frame, line) for frame, line in frames if not frame.f_code.co_filename.startswith(_NOT_THE_USERS)]


def calling_frame() -> FrameType:
    """That which called the torch function that a mode is now handling. in_fp32.py.jinja has the same rule."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    above = itertools.dropwhile(lambda frame: frame.f_code.co_name != "__torch_function__", frames)
    return next(frame for frame in above if not _only_relays(frame))


def is_the_suites(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_THE_SUITES)


def custom_forwards(base: Any = torch.autograd.Function) -> dict[CodeType | None, type]:
    """Every autograd Function, under the code of its forward. No mode sees its `apply`."""
    found: dict[CodeType | None, type] = {}
    for each in base.__subclasses__():
        found |= {**custom_forwards(each), getattr(inspect.unwrap(each.forward), "__code__", None): each}
    return found


def custom_function(frame: FrameType, forwards: Mapping[CodeType | None, type]) -> tuple[type, FrameType] | None:
    """The autograd Function whose forward `frame` is part of, and the frame that applied it."""
    frames = (each for each, _ in traceback.walk_stack(frame) if not _only_relays(each))
    for inner, outer in itertools.pairwise(frames):
        if is_the_suites(inner):
            break
        if inner.f_code in forwards:
            return forwards[inner.f_code], outer
    return None


def _only_relays(frame: FrameType) -> bool:
    module = str(frame.f_globals.get("__name__"))
    in_torch = module.startswith("torch.") and not module.startswith("torch.nn.modules.")
    return in_torch or frame.f_code.co_name == "__torch_function__"


def library_function(error: Exception, own_package: str) -> LibraryFunction | None:
    """The function through which a module's code entered the package that raised, if that is another than its own."""
    frames = [frame for frame, _ in frames_of(error)]
    if not frames or (package := package_of(frames[-1])) == own_package:
        return None
    entered = max((index + 1 for index, frame in enumerate(frames) if package_of(frame) != package), default=0)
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


def _names_of(function: object, namespace: dict[str, Any]) -> list[str]:
    return [key for key, value in namespace.items() if value is function]
