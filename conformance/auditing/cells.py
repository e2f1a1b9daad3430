"""The matrix's cells for the stock ops that a module calls."""

import functools
import importlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from conformance import cases
from conformance.auditing.run import Call, Spot
from conformance.auditing.watch import Arguments, name_of
from conformance.oracle.problem import has_b_operand
from conformance.spec.axes import DTYPES
from conformance.spec.cell import STOCK, Cell
from conformance.spec.formats import dtype_name
from conformance.torch_compat import is_operator


@dataclass(frozen=True)
class Use:
    """A module's call of a stock op."""

    cell: Cell
    module: str
    function: str
    measures: Mapping[str, float]


@functools.cache
def _ops_by_function() -> dict[tuple[str, str], tuple[str, bool]]:
    """Each built-in op, with whether it has A+B cells, under the package and name of its stock function.

    A stock kernel that the suite composes is in no model. The functions that it calls belong to their own ops.
    """
    found = {}
    for name in cases.op_names():
        op = importlib.import_module(f"{cases.__name__}.{name}").OP
        module, _, function = str(op.stock).partition(":")
        if not module.startswith(cases.__name__):
            # A stock module, such as LSTMCell, calls the function that its op is named after.
            found[module.partition(".")[0], function if function.islower() else name] = (name, has_b_operand(op))
    return found


def _op_of(function: object) -> tuple[str, bool] | None:
    if is_operator(function):
        package, name, *_ = str(function).split(".")
        return _ops_by_function().get(("torch" if package == "aten" else package, name.removesuffix("_forward")))
    package = getattr(function, "__module__", None) or "torch"  # a method of Tensor has none
    name = getattr(function, "__name__", "").removeprefix("special_")
    return _ops_by_function().get((package.partition(".")[0], name))


def measures_of(function: Any, arguments: Arguments) -> Mapping[str, float]:
    """What a known issue's `starts_at` may name."""
    if is_operator(function) or not (op := _op_of(function)):
        return {}
    measure = importlib.import_module(f"{cases.__name__}._measures").MEASURES.get(op[0])
    with torch.no_grad():
        return dict(measure(*arguments[0], **arguments[1])) if measure else {}


def cell_at(spot: Spot, autocast: torch.dtype | None, device: str) -> Cell | None:
    names = list(map(dtype_name, spot.dtypes))
    if not ((op := _op_of(spot.function)) and names and set(names) <= set(DTYPES)):
        return None
    dtype = "+".join(dict.fromkeys([names[0], names[-1 if op[1] else 0]]))
    return Cell(op[0], STOCK, dtype, dtype_name(autocast) if autocast else "off", device, 1)


def uses_in(calls: Iterable[Call], device: str) -> Iterator[Use]:
    for call in calls:
        for (function, dtypes), measures in call.functions.items():
            if cell := cell_at(Spot(call.key.name, function, dtypes), call.autocast, device):
                yield Use(cell, call.key.name, name_of(function), {**measures, "calls": call.key.number + 1})
