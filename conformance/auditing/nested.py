"""The tensors inside a call's arguments and results, however they are nested."""

import copy
import enum
import types
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

from torch import Tensor, nn

Path = tuple[object, ...]
Change = Callable[[Path, Tensor], Tensor]
_OPAQUE = (nn.Module, type, enum.Enum, types.ModuleType, types.FunctionType, types.MethodType)


def tensors_in(value: object) -> dict[Path, Tensor]:
    found: dict[Path, Tensor] = {}
    swap(value, lambda path, tensor: found.setdefault(path, tensor))
    return found


def swap(value: Any, change: Change) -> Any:
    """Change the floating-point tensors. Containers stay the same objects, since a callee may add to one."""
    return _Walk(change, None).visit(value, (), 0)


def rebuild(value: Any, change: Change, state: Change) -> Any:
    """The same in a copy. `state` gets the other tensors: integers, and those deep in an object such as a cache."""
    return _Walk(change, state).visit(value, (), 0)


class _Walk:
    def __init__(self, change: Change, state: Change | None) -> None:
        self.change, self.state = change, state
        self.entered: set[int] = set()

    def visit(self, value: Any, path: Path, objects: int) -> Any:
        """`objects` counts those that `value` lies in."""
        if isinstance(value, Tensor):
            if value.is_floating_point() and not (value.is_sparse or value.is_nested) and objects < 2:
                return self.change(path, value)
            return self.state(path, value) if self.state else value
        if isinstance(value, _OPAQUE) or id(value) in self.entered or objects > 2:
            return value
        self.entered.add(id(value))
        try:
            return self._within(value, path, objects)
        finally:
            self.entered.remove(id(value))

    def _within(self, value: Any, path: Path, objects: int) -> Any:
        if isinstance(value, tuple):
            items = [self.visit(each, (*path, index), objects) for index, each in enumerate(value)]
            if all(new is old for new, old in zip(items, value, strict=True)):
                return value
            return value._make(items) if hasattr(value, "_make") else type(value)(items)
        if isinstance(value, list | MutableMapping):
            parts = list(value.items() if isinstance(value, Mapping) else enumerate(value))
            put: Any = type(value).__setitem__
        else:
            names = [*getattr(value, "__dict__", ()), *getattr(value, "__dataclass_fields__", ())]
            parts = [(name, getattr(value, name)) for name in dict.fromkeys(names) if hasattr(value, name)]
            put, objects = object.__setattr__, objects + (not hasattr(value, "__dataclass_fields__"))
        if self.state and (parts or isinstance(value, list | MutableMapping)):
            try:
                value = copy.copy(value)
            except (TypeError, copy.Error):
                return value
        for key, old in parts:
            if (new := self.visit(old, (*path, key), objects)) is not old:
                put(value, key, new)
        return value
