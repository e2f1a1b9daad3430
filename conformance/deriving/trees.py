"""What lies within arguments and results, whatever their classes, by names such as `output[0].state`."""

import dataclasses
import enum
import functools
import logging
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask

_SEQUENCES = (tuple, list, deque)
_WHOLE = (Tensor, type, enum.Enum, types.ModuleType, logging.Logger, BlockMask)
_BASES = (OrderedDict, defaultdict, dict, list, deque, types.SimpleNamespace, object)


def leaves(value: Any, name: str, _within: tuple[int, ...] = ()) -> dict[str, Any]:
    """The tensors, the numbers, and whatever else has no parts that can be seen."""
    if id(value) in _within:
        return {}
    if (parts := _parts(value)) is None:
        return {name: value}
    within = (*_within, id(value))
    return {path: each for key, part in parts.items() for path, each in leaves(part, name + key, within).items()}


def tensors_in(value: Any, name: str) -> dict[str, Tensor]:
    return {path: each for path, each in leaves(value, name).items() if isinstance(each, Tensor)}


def modules_in(value: Any, _within: tuple[int, ...] = ()) -> list[nn.Module]:
    if isinstance(value, nn.Module):
        return [value]
    parts = {} if id(value) in _within else _parts(value) or {}
    return [each for part in parts.values() for each in modules_in(part, (*_within, id(value)))]


def rebuilt(value: Any, change: Callable[[Tensor], Tensor], numbers: Mapping[int, int]) -> Any:
    """A copy of the same classes, which a callee may alter. `numbers` maps the whole numbers that are to change."""
    return _copied(change, {}, numbers, value)


def _copied(change: Callable[[Tensor], Tensor], copies: dict[int, Any], numbers: Mapping[int, int], value: Any) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if type(value) is int:
        return numbers.get(value, value)
    if isinstance(value, types.MethodType):
        return types.MethodType(value.__func__, copies.get(id(value.__self__), value.__self__))
    if isinstance(value, types.MappingProxyType):
        return types.MappingProxyType(_copied(change, copies, numbers, dict(value)))
    if id(value) in copies or _parts(value) is None or _is_a_label(value):
        return copies.get(id(value), value)
    is_record = isinstance(value, (Mapping, *_SEQUENCES)) or dataclasses.is_dataclass(value)
    if isinstance(value, nn.Module) or not (is_record or tensors_in(value, "")):
        numbers = {}  # its sizes are its own
    return _copy_of(value, functools.partial(_copied, change, copies, numbers), copies)


def _parts(value: Any) -> dict[str, Any] | None:
    if isinstance(value, nn.Module):
        return {f".{name}": each for name, each in (*value.named_parameters(), *value.named_buffers())}
    if isinstance(value, _WHOLE) or (callable(value) and not dataclasses.is_dataclass(value)):
        return None
    attributes = _attributes(value)
    named = {f".{name}": each for name, each in (attributes or {}).items()}
    if isinstance(value, Mapping):
        # One that is no dict keeps its items in its attributes.
        others = {name: each for name, each in named.items() if isinstance(value, dict) and name[1:] not in value}
        return {f"[{key!r}]": each for key, each in value.items()} | others
    if isinstance(value, _SEQUENCES):
        return {f"[{index}]": each for index, each in enumerate(value)} | named
    return None if attributes is None else named


def _attributes(value: Any) -> dict[str, Any] | None:
    """None for an object that keeps what it holds out of Python's sight."""
    kinds = [vars(kind) for kind in type(value).__mro__]
    slots = [
        n for kind in kinds if "__slots__" in kind for n, it in kind.items() if type(it) is types.MemberDescriptorType
    ]
    if not (slots or type(value).__dictoffset__):
        return None
    return (dict(vars(value)) if type(value).__dictoffset__ else {}) | {
        name: getattr(value, name) for name in slots if hasattr(value, name)
    }


def _is_a_label(value: Any) -> bool:
    """Such as one of a class's constants, which its users may tell apart by identity."""
    if isinstance(value, (Mapping, nn.Module, *_SEQUENCES)) or dataclasses.is_dataclass(value):
        return False
    return all(isinstance(each, str | int | float) for each in (_attributes(value) or {}).values())


def _copy_of(value: Any, copied: Callable[[Any], Any], copies: dict[int, Any]) -> Any:
    """It calls none of the class's own code, which may take other arguments, or write through to the original."""
    kind = type(value)
    if hasattr(kind, "__del__"):  # a copy would release what the original holds
        return value
    copy: Any
    if isinstance(value, tuple):
        items = list(map(copied, value))
        is_built_in = isinstance(kind.__new__, types.BuiltinFunctionType)  # as torch.Size is
        copy = kind.__new__(kind, items) if is_built_in else tuple.__new__(kind, items)
    else:
        base: Any = next(each for each in _BASES if isinstance(value, each))
        try:
            copies[id(value)] = copy = base.__new__(kind)
        except TypeError:  # it is written in C
            return value
        if isinstance(value, dict):
            base.__init__(copy, *[value.default_factory] if isinstance(value, defaultdict) else [])
            for key, each in base.items(value):
                base.__setitem__(copy, key, copied(each))
        elif isinstance(value, list | deque):
            base.__init__(copy, map(copied, value), *[value.maxlen] if isinstance(value, deque) else [])
    if kind.__dictoffset__ and vars(value) is value:
        copy.__dict__ = copy
        return copy
    for name, each in (_attributes(value) or {}).items():
        if kind.__dictoffset__ and name in vars(value):
            vars(copy)[name] = copied(each)
        else:
            object.__setattr__(copy, name, copied(each))
    return copy
