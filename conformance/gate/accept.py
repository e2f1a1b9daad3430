"""Known-issue entries for a run's unexpected failures: as nearly as can be told, one for each fault."""

import glob
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from conformance.matrix.known_issues import is_a_test
from conformance.report.diagnosis import explain
from conformance.results.failure import Failure, gist
from conformance.results.model import CellResult
from conformance.spec import axes

Box = tuple[tuple[Any, ...], ...]  # some values of each axis, standing for all their combinations


@dataclass(frozen=True)
class Sighting:
    cell: CellResult
    check: str
    failure: Failure

    @property
    def status(self) -> str | None:
        return self.cell.status if self.failure.fatal else None

    @property
    def error(self) -> str | None:
        return gist(str(self.failure.raised)) if self.failure.raised else None

    @property
    def family(self) -> tuple[object, ...]:
        """Failures of different families never share an entry."""
        cell, failure = self.cell, self.failure
        kind = "wrong_values" if failure.kind == "not_finite" else failure.kind
        return cell.kernel, cell.op, kind, self.status, self.error, failure.profile is None, failure.tensor is None


Fault = list[Sighting]


def entries_for(cells: Sequence[CellResult], reason: str | None) -> list[dict[str, Any]]:
    families: dict[tuple[object, ...], list[Sighting]] = defaultdict(list)
    for cell in cells:
        for each in (Sighting(cell, check, failure) for check, failure in cell.failures() if failure.known is None):
            families[each.family].append(each)
    alike: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for family in families.values():
        for entry in (entry for fault in _faults(family) for entry in _entries(fault, reason)):
            test = entry["op"].partition("[")[0] if is_a_test(entry["op"]) else entry["op"]
            alike[repr({**entry, "op": test, "reason": ""})].append(entry)
    # The parameters of one test share an entry.
    return [same[0] | {"op": _unwrapped(tuple(dict.fromkeys(each["op"] for each in same)))} for same in alike.values()]


def _faults(family: list[Sighting]) -> list[Fault]:
    if family[0].error:  # its words tell it from any other
        return [family]
    symptoms: dict[tuple[object, ...], dict[str, Fault]] = defaultdict(lambda: defaultdict(list))
    for each in family:
        symptoms[each.check, each.failure.tensor][each.cell.id].append(each)
    across_cells = [fault for by_cell in symptoms.values() for fault in _joined(by_cell.values(), _share_a_profile)]
    return _joined(across_cells, _mostly_show_together)


def _joined(parts: Iterable[Fault], belong_together: Callable[[Fault, Fault], bool]) -> list[Fault]:
    faults: list[Fault] = []
    for part in parts:
        if kin := next((fault for fault in faults if belong_together(fault, part)), None):
            kin += part
        else:
            faults.append(list(part))
    return faults


def _share_a_profile(one: Fault, other: Fault) -> bool:
    return not {each.failure.profile for each in one}.isdisjoint(each.failure.profile for each in other)


def _mostly_show_together(one: Fault, other: Fault) -> bool:
    ones, others = ({(each.cell.id, each.failure.profile) for each in fault} for fault in (one, other))
    return 2 * len(ones & others) >= len(ones | others)


def _entries(fault: Fault, reason: str | None) -> Iterator[dict[str, Any]]:
    by_point: dict[tuple[Any, ...], Fault] = defaultdict(list)
    for each in fault:
        by_point[tuple(getattr(each.cell, axis) for axis in axes.PLURALS)].append(each)
    first = fault[0]
    for box in _boxes(by_point):
        inside = [each for point in product(*box) for each in by_point[point]]
        fields: dict[str, Any] = {
            "kernel": first.cell.kernel,
            "op": first.cell.op,
            **dict(zip(axes.PLURALS, box, strict=True)),
        }
        fields |= {
            "check": tuple(dict.fromkeys(each.check for each in inside)),
            "status": first.status,
            # Where a kernel runs out of time varies.
            "profile": ()
            if first.status == "timeout" or _is_of_any_input(inside)
            else _patterns(each.failure.profile for each in inside),
            "tensor": _patterns(each.failure.tensor for each in inside),
            "error": first.error,
            "reason": reason or _reason(inside),
        }
        yield {key: _unwrapped(value) for key, value in fields.items() if value}


def _is_of_any_input(fault: Fault) -> bool:
    """A test's inputs change with its effort. Such a fault does not depend on them, if the example shows it."""
    return any(
        is_a_test(each.cell.op)
        and each.failure.kind in ("overwritten", "wrong_dtype", "silent_cast", "no_gradient")
        and each.failure.profile == next(iter(each.cell.profiles), None)
        for each in fault
    )


def _patterns(names: Iterable[str | None]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(glob.escape(name) for name in names if name))


def _reason(fault: Fault) -> str:
    first = fault[0]
    failures = [each.failure for each in fault if each.cell is first.cell and each.check == first.check]
    return " ".join(explain(first.cell, first.check, failures)[0].split())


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
