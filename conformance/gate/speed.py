"""Telling a kernel that got slower from a machine that was busy. docs/bench.md has the calibration."""

import math
from dataclasses import dataclass
from statistics import median

from conformance.gate.changes import Change
from conformance.report.grid import count
from conformance.results.model import CellResult, Results, Timing

DEFAULT_SLOWDOWN = 1.15
_BETWEEN_RUNS = 0.02  # the noise that rounds cannot show, such as where the tensors happen to lie
_SURE = 3.0  # standard errors
_MAD_TO_ERROR = 1.4826 * 1.2533  # from a normal sample's median deviation to its median's error, times sqrt(n)


@dataclass(frozen=True)
class Pair:
    old: Timing
    new: Timing

    @property
    def growth(self) -> float:
        return self.old.speedup / self.new.speedup

    def slower_by(self, factor: float) -> bool:
        noise = math.hypot(_standard_error(self.old), _standard_error(self.new), _BETWEEN_RUNS)
        return self.growth > factor and math.log(self.growth) > _SURE * noise


def compare_speed(base: Results, new: Results, slowdown: float) -> tuple[list[Change], list[str]]:
    """The cells that got slower, and notes on what was not compared."""
    before, after = ({cell.id: cell for cell in results.cells if cell.timings} for results in (base, new))
    if not (before and after):
        return [], [f"Speed is not compared: {'NEW' if before else 'BASE'} has no timings."] if before or after else []
    if _hardware(base) != _hardware(new):
        return [], ["Speed is not compared, since ratios differ between processors. Time both on one machine."]
    pairs = {name: _pairs(before[name], cell) for name, cell in after.items() if name in before}
    changes = [
        Change(after[name], "slower", _describe(slower, len(timed)))
        for name, timed in pairs.items()
        if (slower := _slower(timed, slowdown))
    ]
    compared, earlier = sum(map(len, pairs.values())), sum(len(cell.timings) for cell in before.values())
    note = f"Speed is compared in {count(compared, 'timing')}."
    if compared < earlier:
        note += f" For {earlier - compared:,} more of BASE's, NEW has none with the same sizes and threads."
    return changes, [note]


def _slower(pairs: list[Pair], slowdown: float) -> list[Pair]:
    """Among thousands of timings some stray, so it takes half of a cell's, or one that is far slower."""
    slower = [pair for pair in pairs if pair.slower_by(slowdown)]
    convincing = len(slower) >= min(len(pairs), max(2, len(pairs) / 2)) or any(
        pair.slower_by(slowdown**3) for pair in slower
    )
    return slower if convincing else []


def _pairs(old: CellResult, new: CellResult) -> list[Pair]:
    def conditions(timing: Timing) -> object:
        return timing.size, timing.phase, timing.sizes, timing.threads, timing.control

    return [Pair(was, now) for was in old.timings for now in new.timings if conditions(was) == conditions(now)]


def _standard_error(timing: Timing) -> float:
    ratios = [math.log(own / control) for own, control in zip(timing.seconds, timing.control_seconds, strict=False)]
    middle = median(ratios)
    return _MAD_TO_ERROR * median(abs(ratio - middle) for ratio in ratios) / math.sqrt(len(ratios))


def _describe(slower: list[Pair], timed: int) -> str:
    worst = max(slower, key=lambda pair: pair.growth)
    speedups = f"its speed-up over the control went from {worst.old.speedup:.2f}× to {worst.new.speedup:.2f}×"
    place = f"{worst.new.phase} at the {worst.new.size} size"
    return f"{worst.growth:.2f}× slower in {place}: {speedups}; slower in {len(slower)} of {count(timed, 'timing')}"


def _hardware(results: Results) -> object:
    environment = results.environment
    return (
        environment.cpu,
        environment.cpu_capability,
        environment.native_fp16,
        environment.native_bf16,
        environment.gpu,
    )
