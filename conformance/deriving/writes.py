"""What a call writes to, among the tensors and numbers that it can reach."""

import copy
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import numpy
from torch import Tensor

from conformance.oracle.widening import narrow
from conformance.torch_compat import times_written, unseen_by_dispatch_modes

NUMBERS = (numbers.Number, numpy.bool_, numpy.ndarray)


def is_result(value: Any) -> bool:
    return isinstance(value, (Tensor, *NUMBERS))


def watch_for_writes(look_up: Callable[[], Mapping[str, Any]]) -> Callable[[], dict[str, Any]]:
    """Gives a function for what has been written since. It looks again, since a callee may rebind a tensor."""
    before = {name: _snapshot(each) for name, each in look_up().items()}
    return lambda: {name: it for name, it in look_up().items() if is_result(it) and _differs(it, before.get(name))}


def _snapshot(value: Any) -> tuple[Any, int, Any]:
    if not isinstance(value, Tensor):
        return value, 0, copy.copy(value) if is_result(value) else None
    with unseen_by_dispatch_modes():
        return value, times_written(value), narrow(value).clone()


def _differs(value: Any, before: tuple[Any, int, Any] | None) -> bool:
    """A write counts even if it changes no value, as it may on another input."""
    if before is None or isinstance(value, Tensor) != isinstance(before[0], Tensor):
        return True
    if not isinstance(value, Tensor):
        return value is not before[0] and not numpy.array_equal(value, before[2])
    if value is before[0] and times_written(value) != before[1]:
        return True
    with unseen_by_dispatch_modes():
        now, was = narrow(value), before[2]
        return type(now) is Tensor and (
            now.shape != was.shape or not ((now == was) | (now.isnan() & was.isnan())).all()
        )
