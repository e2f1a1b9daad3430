"""What a cell opens to."""

import functools
from dataclasses import dataclass
from typing import Any

from conformance.report.table import Entry
from conformance.results.model import CellResult, Measurement, OpNotes
from conformance.spec.policy import PART_LIMIT, WHOLE_LIMIT

_PLOTTED = {"forward": "", "backward": ".grad"}
_MOST_CHARTS = 48  # an operator such as unbind returns thousands of tensors


@dataclass(frozen=True)
class DtypeRow:
    tensor: str
    dtypes: list[str]
    stock: str | None  # set where stock PyTorch returned another


def dtype_rows(cell: CellResult, role: str) -> list[DtypeRow]:
    """Tensors that are alike share a row, since a stacked LSTM has dozens."""
    seen: dict[str, dict[str, None]] = {}
    stock = {}
    for profile in cell.profiles.values():
        for tensor, dtype in getattr(profile.dtypes, role).items():
            seen.setdefault(tensor, {})[dtype] = None
            if role == "outputs" and profile.dtypes.stock_outputs.get(tensor, dtype) != dtype:
                stock[tensor] = profile.dtypes.stock_outputs[tensor]
    alike: dict[tuple[tuple[str, ...], str | None], list[str]] = {}
    for tensor, dtypes in seen.items():
        alike.setdefault((tuple(dtypes), stock.get(tensor)), []).append(tensor)
    return [DtypeRow(_some_of(tensors), list(dtypes), other) for (dtypes, other), tensors in alike.items()]


def _some_of(names: list[str]) -> str:
    return ", ".join(names[:_MOST_CHARTS]) + (
        f" and {len(names) - _MOST_CHARTS:,} more" if names[_MOST_CHARTS:] else ""
    )


def errors_by_tensor(cell: CellResult) -> dict[str, list[Measurement]]:
    errors: dict[str, list[Measurement]] = {}
    for name, check in cell.checks.items():
        for each in check.measurements:
            errors.setdefault(each.tensor + _PLOTTED.get(name, f" ({name})"), []).append(each)
    return errors


@functools.cache
def worst_error(entry: Entry) -> tuple[str, Measurement] | None:
    named = ((tensor, each) for tensor, errors in errors_by_tensor(entry.cell).items() for each in errors)
    return max(named, key=lambda pair: pair[1].budget_used, default=None)


def _figures(error: Measurement) -> list[object]:
    """Most of a page's bytes are these, so one that passes gets only what its bar shows."""
    if error.whole is not None and error.part is not None and error.whole <= WHOLE_LIMIT and error.part <= PART_LIMIT:
        return [error.profile, round(error.whole, 1)]
    return [error.profile, error.whole, error.part, error.relative]


def _without_their_point(cell: CellResult, op: OpNotes | None) -> set[str]:
    """The profiles that passed only with the option that they are about replaced, such as a mask's with no mask."""
    replaced = {(skip.name, skip.wanted) for skip in cell.skips if skip.kind == "setting"}
    changed = {name for name, notes in (op.profiles if op else {}).items() if notes.options.items() & replaced}
    return changed - {failure.profile for _, failure in cell.failures()}


def bulk(entry: Entry, op: OpNotes | None) -> dict[str, Any]:
    """What the page's script draws below the text of a cell."""
    cell = entry.cell
    hidden = _without_their_point(cell, op)
    visible = {name: [e for e in errors if e.profile not in hidden] for name, errors in errors_by_tensor(cell).items()}
    charts = {tensor: errors for tensor, errors in visible.items() if errors}
    worst = set(sorted(charts, key=lambda tensor: -max(each.budget_used for each in charts[tensor]))[:_MOST_CHARTS])
    return {
        "op": cell.op,
        "hidden": [name for name in cell.profiles if name in hidden],
        "sizes": {name: "×".join(map(str, profile.sizes.values())) for name, profile in cell.profiles.items()},
        "errors": [[tensor, list(map(_figures, errors))] for tensor, errors in charts.items() if tensor in worst],
        "undrawn": len(charts) - len(worst),
        "stack": next((failure.detail for _, failure in reversed(list(cell.failures())) if failure.detail), None),
        "script": entry.edition.results.scripts.get(cell.repro or ""),
    }
