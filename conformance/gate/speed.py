"""Telling a kernel that got slower from a machine that was busy. docs/method/comparing.md has the calibration."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median

from conformance.errors import UsageError
from conformance.gate.changes import Change
from conformance.results.model import CellResult, Results, Timing
from conformance.results.record import count

DEFAULT_SLOWDOWN = 1.15
_TIMINGS_PER_CELL = 6
_SURE = 3.0  # standard errors
_MAD_TO_DEVIATION = 1.4826
_MEDIANS_ERROR = 1.2533  # times that of the mean


@dataclass(frozen=True)
class Pair:
    cell: CellResult
    old: Timing
    new: Timing

    @property
    def growth(self) -> float:
        return self.old.speedup / self.new.speedup

    @property
    def noise(self) -> float:
        return math.hypot(_standard_error(self.old), _standard_error(self.new))


def compare_speed(base: Results, new: Results, slowdown: float) -> tuple[list[Change], list[str]]:
    """The cells that got slower, and notes on what was not compared."""
    before, after = ({c.id: c for c in results.cells if c.timings or c.not_timed} for results in (base, new))
    if not (before and after):
        return [], [f"Speed is not compared: {'NEW' if before else 'BASE'} has no timings."] if before or after else []
    if base.environment.hardware != new.environment.hardware:
        return [], ["Speed is not compared, since ratios differ between processors. Time both on one machine."]
    was, now = ({each.threads for cell in side.values() for each in cell.timings} for side in (before, after))
    if was and now and not was & now:
        raise UsageError(f"BASE was timed with --threads {min(was)} and NEW with {min(now)}; time both alike")
    lost = [change for name, cell in after.items() if name in before for change in _lost(before[name], cell)]
    pairs = [pair for name, cell in after.items() if name in before for pair in _pairs(before[name], cell)]
    changes: dict[str, Change] = {}
    for name, group in _groups(pairs):
        if _is_slower(group, len(pairs), slowdown, least_power=1 if name == "overall" else 1.25):
            changes = {change.cell.id: change for change in _changes(name, group)} | changes
    note = f"Speed is compared in {count(len(pairs), 'timing')}."
    if (missing := sum(len(cell.timings) for cell in before.values()) - len(pairs)) > 0:
        note += f" For {missing:,} more of BASE's, NEW has none with the same sizes and threads."
    return [changes[name] for name in after if name in changes] + lost, [note]


def _lost(old: CellResult, new: CellResult) -> list[Change]:
    """Such as a size at which it now runs out of memory. One that is left out as too slow shows at a smaller size."""
    was_timed = {(each.size, each.phase) for each in old.timings if old.status == new.status}
    lost = [each for each in new.not_timed if each.kind != "too_slow" and (each.size, each.phase) in was_timed]
    return [Change(new, "coverage_lost", f"it is no longer timed: {each.message}") for each in lost[:1]]


def _groups(pairs: list[Pair]) -> Iterator[tuple[str, list[Pair]]]:
    """The timings that one change in a kernel's code might slow down together, largest first."""
    groups = defaultdict(list)
    for pair in pairs:
        cell, size, phase = pair.cell, f"at the {pair.new.size} size", f"in {pair.new.phase}"
        setting = f"in {cell.dtype} with autocast {cell.autocast}"
        for name in ("overall", phase, size, f"in {cell.dtype}", f"with autocast {cell.autocast}", setting):
            groups[name, cell.op, cell.kernel, cell.device, cell.world_size].append(pair)
        groups[f"{phase} {size}, {setting}", cell.op, cell.kernel, cell.device, cell.world_size].append(pair)
    return ((name, group) for (name, *_), group in sorted(groups.items(), key=lambda each: -len(each[1])))


def _is_slower(group: list[Pair], compared: int, slowdown: float, least_power: float) -> bool:
    """A busy neighbour can move a ratio for seconds, so a few timings among many must be slower by more."""
    power = (1 + math.log(compared / len(group)) / 3) * math.sqrt(min(compared, _TIMINGS_PER_CELL) / len(group))
    noise = _MEDIANS_ERROR * median(pair.noise for pair in group) / math.sqrt(len(group))
    return math.log(_growth(group)) > max(max(least_power, power) * math.log(slowdown), _SURE * noise)


def _changes(name: str, group: list[Pair]) -> Iterator[Change]:
    """For the group's cells that share in its slowdown."""
    cells = defaultdict(list)
    for pair in group:
        cells[pair.cell.id].append(pair)
    growth = _growth(group)
    for own in cells.values():
        if max(pair.growth for pair in own) >= growth or _growth(own) > math.sqrt(growth):
            detail = f"the kernel is {growth:.2f}× slower {name}, in the median of {count(len(group), 'timing')}"
            yield Change(
                own[0].cell, "slower", detail + (f"; {_growth(own):.2f}× in this cell" if len(cells) > 1 else "")
            )


def _growth(pairs: list[Pair]) -> float:
    return median(pair.growth for pair in pairs)


def _pairs(old: CellResult, new: CellResult) -> list[Pair]:
    def conditions(timing: Timing) -> object:
        return timing.size, timing.phase, timing.sizes, timing.threads, timing.control

    return [Pair(new, was, now) for was in old.timings for now in new.timings if conditions(was) == conditions(now)]


def _standard_error(timing: Timing) -> float:
    ratios = [math.log(own / control) for own, control in zip(timing.seconds, timing.control_seconds, strict=False)]
    middle = median(ratios)
    deviation = _MAD_TO_DEVIATION * median(abs(ratio - middle) for ratio in ratios)
    return _MEDIANS_ERROR * deviation / math.sqrt(len(ratios))
