"""The matrix's cells for the stock ops that a module calls, with their known issues."""

import functools
import importlib
from collections.abc import Iterable, Iterator

from conformance import cases
from conformance.auditing.run import Call
from conformance.matrix.known_issues import built_in_issues
from conformance.oracle.problem import has_b_operand
from conformance.results.audit import KnownCell
from conformance.results.model import Environment, KnownAs
from conformance.spec.axes import DTYPES
from conformance.spec.cell import STOCK, Cell
from conformance.spec.formats import dtype_name


@functools.cache
def _ops_by_function() -> dict[str, tuple[str, bool]]:
    """Each built-in op, with whether it has A+B cells, under its own name and that of its stock function."""
    found = {}
    for name in cases.op_names():
        op = importlib.import_module(f"{cases.__name__}.{name}").OP
        found[name] = found[str(op.stock).rpartition(":")[2]] = (name, has_b_operand(op))
    return found


def cells_of(calls: Iterable[Call], device: str) -> Iterator[Cell]:
    for call in calls:
        for function, dtypes in call.functions:
            name = getattr(function, "__name__", "").partition(".")[0].removesuffix("_forward")  # as in torch.ops
            names = list(map(dtype_name, dtypes))
            if name in _ops_by_function() and names and set(names) <= set(DTYPES):
                op, mixed = _ops_by_function()[name]
                dtype = "+".join(dict.fromkeys([names[0], names[-1 if mixed else 0]]))
                yield Cell(op, STOCK, dtype, dtype_name(call.autocast) if call.autocast else "off", device, 1)


def with_known_issues(cells: Iterable[Cell], environment: Environment) -> Iterator[KnownCell]:
    entries = [issue.entry for issue in built_in_issues(cases.op_names()) if issue.holds_in(environment)]
    for cell in dict.fromkeys(cells):
        flags = f"--op {cell.op} --kernel {cell.kernel} --dtype {cell.dtype} --autocast {cell.autocast}"
        yield KnownCell(
            id=cell.id,
            command=f"conformance run {flags} --device {cell.device} --world-size 1",
            known=[KnownAs(reason=entry.reason, link=entry.link) for entry in entries if entry.selects(cell)],
        )
