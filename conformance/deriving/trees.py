"""The leaves of nested arguments and results, by names such as `output[0]`."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor


def change_leaves(change: Callable[[str, Any], Any], value: Any, name: str) -> Any:
    """A copy of `value`, in which each leaf is what `change` makes of its name and of it."""
    if isinstance(value, Mapping):
        return {key: change_leaves(change, each, f"{name}[{key!r}]") for key, each in value.items()}
    if isinstance(value, tuple | list):
        items = [change_leaves(change, each, f"{name}[{index}]") for index, each in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = (each.name for each in dataclasses.fields(value) if each.init)
        return dataclasses.replace(
            value, **{f: change_leaves(change, getattr(value, f), f"{name}.{f}") for f in fields}
        )
    return change(name, value)


def leaves(value: Any, name: str) -> dict[str, Any]:
    found: dict[str, Any] = {}
    change_leaves(found.setdefault, value, name)
    return found


def tensors_in(value: Any, name: str) -> dict[str, Tensor]:
    return {path: each for path, each in leaves(value, name).items() if isinstance(each, Tensor)}
