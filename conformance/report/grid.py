"""Cells arranged as the table shows them, in the terminal and on the page."""

from collections.abc import Sequence
from dataclasses import dataclass

from conformance.results.model import CellResult
from conformance.results.record import count
from conformance.spec.axes import AUTOCAST

MEANINGS = {
    "ok": "passes",
    "ok*": "passes, with something skipped",
    "FAIL": "fails",
    "fail": "fails, a known issue",
    "CRASH": "crashed",
    "crash": "crashed, a known issue",
    "HANG": "timed out",
    "hang": "timed out, a known issue",
    "n/a": "unsupported",
    "-": "not run",
    "ERROR": "the suite failed",
}
_SUFFIXES = {"at_scale": ("^", "only at large sizes"), "extreme": ("~", "only on extreme values")}
_MARKS = {"pass": "ok", "fail": "FAIL", "crash": "CRASH", "timeout": "HANG", "unsupported": "n/a", "not_run": "-"}


def mark(cell: CellResult) -> str:
    text = _MARKS.get(cell.status, "ERROR")
    text = text.lower() if cell.known else "ok*" if text == "ok" and cell.skips else text
    return text + _SUFFIXES.get(cell.severity or "", ("",))[0]


def legend(cells: Sequence[CellResult]) -> dict[str, str]:
    used = {mark(cell).rstrip("^~") for cell in cells}
    suffixes = dict(each for severity, each in _SUFFIXES.items() if any(cell.severity == severity for cell in cells))
    return {text: meaning for text, meaning in MEANINGS.items() if text in used} | suffixes


def ranks(world_size: int) -> str:
    return count(world_size, "rank")


def row_of(cell: CellResult) -> tuple[str, str, str, int]:
    return cell.op, cell.kernel, cell.device, cell.world_size


def was_called(cell: CellResult) -> bool:
    """False for an absent device or package, and for a kernel that is not for this device."""
    return cell.status != "not_run" and cell.ruled_out != "device"


def why_idle(cells: Sequence[CellResult]) -> str:
    """The kernels among `cells`, by the reason why they did not run."""
    kernels: dict[str, dict[str, None]] = {}
    for cell in cells:
        kernels.setdefault(idle_reason(cell), {})[cell.kernel] = None
    return "; ".join(f"{', '.join(names)} ({reason})" for reason, names in kernels.items())


def idle_reason(cell: CellResult) -> str:
    """Its first clause."""
    reason = (cell.reason or "no reason recorded") if cell.status == "not_run" else "not for this device"
    return reason.partition(";")[0]


@dataclass(frozen=True)
class Grid:
    """One device and world size. Rows are op and kernel; columns are dtype and autocast."""

    title: str
    dtypes: list[str]
    autocasts: list[str]
    rows: dict[tuple[str, str], dict[tuple[str, str], CellResult]]

    @property
    def cells(self) -> list[CellResult]:
        return [cell for row in self.rows.values() for cell in row.values()]


def grids(cells: Sequence[CellResult]) -> list[Grid]:
    """Without the rows in which nothing ran."""
    busy = {row_of(cell) for cell in cells if was_called(cell)}
    cells = [cell for cell in cells if row_of(cell) in busy]
    dtypes = list(dict.fromkeys(cell.dtype for cell in cells))
    used = {cell.autocast for cell in cells}
    autocasts = [mode for mode in AUTOCAST if mode in used]
    found: dict[tuple[str, int], Grid] = {}
    for cell in cells:
        empty = Grid(f"{cell.device} · {ranks(cell.world_size)}", dtypes, autocasts, {})
        grid = found.setdefault((cell.device, cell.world_size), empty)
        grid.rows.setdefault((cell.op, cell.kernel), {})[cell.dtype, cell.autocast] = cell
    return list(found.values())
