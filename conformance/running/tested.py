"""A run that tested nothing, or nothing of one of the user's kernels, is no pass."""

from collections.abc import Callable, Sequence
from typing import Any

from conformance.errors import UsageError
from conformance.matrix.schema import Selector
from conformance.results.model import CellResult
from conformance.running.plan import Plan
from conformance.spec.cell import Cell


def require_tested(
    plan: Plan, results: Sequence[CellResult], other_shards: Sequence[Cell] = (), devices: Sequence[str] = ()
) -> None:
    if faults := [cell for cell in results if cell.status == "error"]:
        raise UsageError(f"{len(faults)} of the cells could not be judged, starting with {faults[0].id}")

    def require(complaint: str, within: Callable[[Any], bool], *, may_be_empty: bool = False) -> None:
        cells = list(filter(within, results))
        if any(cell.ran for cell in cells) or any(map(within, other_shards)) or (may_be_empty and not cells):
            return
        raise UsageError(f"{complaint}: {cells[0].reason if cells else 'none is selected'}")

    for device in devices:
        require(f"--require {device}: no {device} cell ran", Selector(device=[device]).selects)
    require("nothing was tested: no cell ran", lambda cell: True)
    for kernel in (kernel for kernel in plan.kernels.values() if not kernel.built_in):
        own = Selector(op=[kernel.op], kernel=[kernel.name]).selects
        require(f"nothing was tested: no {kernel.op} cell of the kernel {kernel.name!r} ran", own, may_be_empty=True)
