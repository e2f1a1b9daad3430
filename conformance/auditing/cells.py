"""The matrix's cells for the stock ops that a module calls."""

import functools
import importlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from conformance import cases
from conformance.auditing.run import Call, Spot
from conformance.auditing.watch import Arguments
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
    measures: Mapping[str, float]


@functools.cache
def _ops_by_function() -> dict[str, tuple[str, bool]]:
    """Each built-in op, with whether it has A+B cells, under its own name and that of its stock function."""
    found = {}
    for name in cases.op_names():
        op = importlib.import_module(f"{cases.__name__}.{name}").OP
        found[name] = found[str(op.stock).rpartition(":")[2]] = (name, has_b_operand(op))
    return found


def _op_of(function: object) -> tuple[str, bool] | None:
    name = getattr(function, "__name__", "").partition(".")[0].removesuffix("_forward")  # as in torch.ops
    return _ops_by_function().get(name)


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
                yield Use(cell, call.key.name, {**measures, "calls": call.key.number + 1})
