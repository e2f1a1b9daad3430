"""Known-issue entries that cover a run's unexpected failures, and no others."""

import glob
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from conformance.report.diagnosis import explain
from conformance.results.failure import Failure
from conformance.results.model import CellResult
from conformance.spec import axes

Box = tuple[tuple[Any, ...], ...]  # some values of each axis, standing for all their combinations
# Figures and paths change from run to run, so a message is matched up to the first of them.
_STEADY_WORDS = re.compile(r"""(?:[A-Za-z_'"(),:=]+\.?(?:\s+|$)){1,30}""")


def entries_for(cells: Sequence[CellResult], reason: str | None) -> list[dict[str, Any]]:
    places: dict[tuple[Any, ...], list[CellResult]] = defaultdict(list)
    reasons: dict[tuple[Any, ...], str] = {}
    for cell in cells:
        for fault, failures in _faults(cell):
            places[fault].append(cell)
            reasons.setdefault(fault, reason or _reason(cell, dict(fault)["check"], failures))
    entries = []
    for fault, failing in places.items():
        kernel, op, *symptoms = fault
        for box in _boxes(tuple(getattr(cell, axis) for axis in axes.PLURALS) for cell in failing):
            fields = [kernel, op, *zip(axes.PLURALS, box, strict=True), *symptoms, ("reason", reasons[fault])]
            entries.append({key: _unwrapped(value) for key, value in fields if value})
    return entries


def _faults(cell: CellResult) -> Iterator[tuple[tuple[tuple[str, Any], ...], list[Failure]]]:
    """Each way in which the cell fails, as an entry's fields. Tensors that fail on the same profiles share one."""
    by_tensor: dict[tuple[Any, ...], list[Failure]] = defaultdict(list)
    for check, failure in cell.failures():
        if failure.known is None:
            status = cell.status if failure.fatal else None
            by_tensor[check, status, _message(failure), failure.profile is None, failure.tensor].append(failure)
    merged: dict[tuple[Any, ...], list[Failure]] = defaultdict(list)
    for (check, status, message, _, tensor), failures in by_tensor.items():
        # Where a kernel runs out of time varies.
        profiles = () if status == "timeout" else _patterns(failure.profile for failure in failures)
        merged[check, status, message, profiles, tensor is None] += failures
    for (check, status, message, profiles, _), failures in merged.items():
        fields = {"kernel": cell.kernel, "op": cell.op, "check": check, "status": status, "profile": profiles}
        fields |= {"tensor": _patterns(failure.tensor for failure in failures), "message": message}
        yield tuple(fields.items()), failures


def _message(failure: Failure) -> str | None:
    steady = _STEADY_WORDS.match(str(failure.raised or ""))
    return steady[0].strip() if steady else None


def _patterns(names: Iterable[str | None]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(glob.escape(name) for name in names if name))


def _reason(cell: CellResult, check: str, failures: Sequence[Failure]) -> str:
    return " ".join(explain(cell, check, failures)[0].split())


def _boxes(points: Iterable[tuple[Any, ...]]) -> list[Box]:
    """Few boxes that together hold exactly these points."""
    boxes: list[Box] = [tuple((value,) for value in point) for point in points]
    for axis in reversed(range(len(axes.PLURALS))):
        along: dict[Box, tuple[Any, ...]] = defaultdict(tuple)
        for box in boxes:
            along[box[:axis] + box[axis + 1 :]] += box[axis]
        boxes = [(*rest[:axis], values, *rest[axis:]) for rest, values in along.items()]
    return boxes


def _unwrapped(value: Any) -> Any:
    return value if not isinstance(value, tuple) else value[0] if len(value) == 1 else list(value)
