"""The matrix's cells for the stock ops that a module calls, with their known issues."""

from collections.abc import Iterable, Iterator

from conformance import cases
from conformance.auditing.record import KnownCell
from conformance.auditing.run import Call
from conformance.matrix.cell import Cell
from conformance.matrix.known_issues import built_in_issues
from conformance.matrix.schema import STOCK
from conformance.oracle.precision import DTYPES, dtype_name
from conformance.results.model import Environment, KnownAs

_OPS = cases.op_names()
_OPS_OF_FUNCTIONS = {"scaled_dot_product_attention": "attention", "rnnt_loss_forward": "rnnt_loss"}
_WITH_ONE_DTYPE = ("dropout", "log_softmax", "cross_entropy", "ctc_loss", "rnnt_loss")


def cells_of(calls: Iterable[Call], device: str) -> Iterator[Cell]:
    for call in calls:
        for function, dtypes in call.functions:
            name = getattr(function, "__name__", "").partition(".")[0]
            op, names = _OPS_OF_FUNCTIONS.get(name, name), list(map(dtype_name, dtypes))
            if op in _OPS and names and set(names) <= DTYPES.keys():
                dtype = "+".join(dict.fromkeys([names[0], names[0 if op in _WITH_ONE_DTYPE else -1]]))
                yield Cell(op, STOCK, dtype, dtype_name(call.autocast) if call.autocast else "off", device, 1)


def with_known_issues(cells: Iterable[Cell], environment: Environment) -> Iterator[KnownCell]:
    entries = [issue.entry for issue in built_in_issues(_OPS) if issue.holds_in(environment)]
    for cell in dict.fromkeys(cells):
        flags = f"--op {cell.op} --kernel {cell.kernel} --dtype {cell.dtype} --autocast {cell.autocast}"
        yield KnownCell(
            id=cell.id,
            command=f"conformance run {flags} --device {cell.device} --world-size 1",
            known=[KnownAs(reason=entry.reason, link=entry.link) for entry in entries if entry.selects(cell)],
        )
