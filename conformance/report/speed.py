"""The benchmark view: an op's kernels and settings side by side, at each size."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from textwrap import shorten

from tabulate import tabulate

from conformance.report.escape import markdown, markdown_table, plain
from conformance.report.grid import mark, ranks
from conformance.report.table import Edition, Entry, Table, grouped, plainest_first
from conformance.results.model import Results, Timing, phases_at
from conformance.results.record import count
from conformance.spec.cell import STOCK
from conformance.spec.op import BENCH_SIZES

_LEAST_GAIN = 0.05
_WIDEST_BAR = 16  # times faster, or slower
_EXPLANATION = (
    "Speed-up is over stock PyTorch in fp32, timed in turns with the kernel. "
    "Times are medians, ± half the interquartile range. "
    "The best is the fastest, with backward if any has one, of the kernels that pass and clearly beat fp32."
)


@dataclass(eq=False)
class SpeedRow:
    entry: Entry
    timings: dict[str, Timing]  # by phase
    untimed: str | None
    by_forward: bool  # no kernel beside it has a backward pass either

    @property
    def setting(self) -> str:
        cell = self.entry.cell
        return cell.dtype if cell.autocast == "off" else f"{cell.dtype}, autocast {cell.autocast}"

    @property
    def sound(self) -> bool:
        return self.entry.cell.status == self.headline.cell.status == "pass"

    @property
    def headline(self) -> Entry:
        """The cell of the grid that it links to."""
        return self.entry.twin or self.entry

    @property
    def skipped(self) -> str:
        """What its pass does not cover."""
        skips = (*self.entry.cell.skips, *self.headline.cell.skips)
        named = (
            f"{each.name}={each.wanted}" if each.kind == "setting" else f"{each.kind} {each.name}" for each in skips
        )
        return ", ".join(dict.fromkeys(named))

    @property
    def may_be_best(self) -> bool:
        """It passes, and it gains more than the clock's noise, which is all that the control's own row has."""
        cell, timing = self.entry.cell, self.ranked
        is_control = (cell.kernel, cell.dtype, cell.autocast) == (STOCK, "fp32", "off")
        noise = max(_LEAST_GAIN, timing.iqr / timing.median) if timing else math.inf
        return self.sound and not is_control and self.speedup > 1 + noise

    @property
    def ranked(self) -> Timing | None:
        """The timing that it is ranked by."""
        return next((timing for phase, timing in self.timings.items() if self.by_forward or phase != "forward"), None)

    @property
    def speedup(self) -> float:
        return self.ranked.speedup if self.ranked else 0.0

    @cached_property
    def error(self) -> float | None:
        """The largest relative error among the outputs and gradients, on the op's first profile."""
        cell = self.entry.cell
        plainest = next(iter(cell.profiles), None)
        checks = [cell.checks[name] for name in ("forward", "backward") if name in cell.checks]
        errors = [each.relative for check in checks for each in check.measurements if each.profile == plainest]
        return None if None in errors else max((error or 0.0 for error in errors), default=None)


@dataclass
class SizeTable:
    """The rows at one size, fastest first, with those that fail after all that pass."""

    size: str
    threads: int  # 0 if nothing was timed
    rows: list[SpeedRow]

    @property
    def best(self) -> SpeedRow | None:
        return next((each for each in self.rows if each.may_be_best), None)

    @cached_property
    def phases(self) -> list[str]:
        return sorted({phase for each in self.rows for phase in each.timings})

    @cached_property
    def shape(self) -> str:
        shapes = [shape_of(timing) for each in self.rows for timing in each.timings.values()]
        return max(shapes, key=shapes.count, default="")

    @property
    def caption(self) -> str:
        return f"{self.size}: {self.shape}; {count(self.threads, 'thread')}" if self.threads else self.size

    def oddity(self, row: SpeedRow) -> str:
        """What sets a row's figures apart from the caption's."""
        timings = row.timings.values()
        notes = [shape_of(each) for each in timings if shape_of(each) != self.shape]
        notes += [f"against the {each.control}" for each in timings if each.control != "stock"]
        return "; ".join(dict.fromkeys(notes))


@dataclass
class OpSpeed:
    edition: Edition
    op: str
    device: str
    world_size: int
    sizes: list[SizeTable]
    left_out: dict[str, list[Entry]]  # the kernels that were judged on this machine and version, and never timed

    @property
    def place(self) -> str:
        return f"{self.device} · {ranks(self.world_size)}"

    @property
    def typical(self) -> SizeTable:
        return max(self.sizes, key=lambda at_size: (at_size.threads > 0, at_size.size == "typical"))


def speeds_of(table: Table) -> list[OpSpeed]:
    groups: dict[tuple[Edition, str, str, int], list[Entry]] = {}
    for entry in (entry for entry in table.entries_and_copies if entry.cell.timings or entry.cell.not_timed):
        groups.setdefault((entry.edition, entry.cell.op, entry.cell.device, entry.cell.world_size), []).append(entry)
    judged = grouped((entry for entry in table.entries if entry.cell.ran), _place)
    speeds = [
        OpSpeed(*key, list(_size_tables(own)), _left_out(judged.get(_place(own[0]), []), own))
        for key, own in groups.items()
    ]
    return sorted(speeds, key=lambda op_speed: (table.devices.index(op_speed.device), op_speed.world_size, op_speed.op))


def _place(entry: Entry) -> tuple[object, ...]:
    return entry.edition.torch, entry.edition.hardware, entry.cell.op, entry.cell.device, entry.cell.world_size


def _left_out(judged: list[Entry], timed: list[Entry]) -> dict[str, list[Entry]]:
    kernels = {entry.cell.kernel for entry in timed}
    untimed = plainest_first(entry for entry in judged if entry.cell.kernel not in kernels)
    return grouped(untimed, lambda entry: entry.cell.kernel)


def _size_tables(entries: list[Entry]) -> Iterator[SizeTable]:
    timed = {(timing.size, timing.threads) for entry in entries for timing in entry.cell.timings}
    left_out = {each.size for entry in entries for each in entry.cell.not_timed}
    timed |= {(size, 0) for size in left_out - {size for size, _ in timed}}
    by_forward = all(entry.cell.forward_only for entry in entries)
    order = {size: index for index, size in enumerate(BENCH_SIZES)}
    for size, threads in sorted(timed, key=lambda each: (order.get(each[0], len(order)), each)):
        rows = []
        for entry in entries:
            timings = {each.phase: each for each in entry.cell.timings if (each.size, each.threads) == (size, threads)}
            reasons = [each.message for each in entry.cell.not_timed if each.size == size]
            if timings or reasons:
                rows.append(SpeedRow(entry, timings, reasons[0] if reasons else None, by_forward))
        yield SizeTable(size, threads, sorted(rows, key=lambda each: (not each.sound, -each.speedup)))


def shape_of(timing: Timing) -> str:
    return ", ".join(f"{name} {size:,}" for name, size in timing.sizes.items())


def duration(timing: Timing) -> str:
    """The median, and half of the interquartile range."""
    unit, name = next(((u, n) for u, n in ((1, "s"), (1e-3, "ms")) if timing.median >= u * 0.9995), (1e-6, "µs"))
    return f"{timing.median / unit:.3g} {name} ±{timing.iqr / timing.median / 2:.0%}"


def factor(speedup: float) -> str:
    return f"{speedup:.2f}×" if speedup >= 0.1 else f"{speedup:.2g}×"


def in_bytes(amount: int | None) -> str:
    if amount is None:
        return ""
    unit, name = next(((u, n) for u, n in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB")) if amount >= u * 0.9995), (1, "B"))
    return f"{amount / unit:.3g} {name}"


def bar(speedup: float) -> str:
    """The style of a bar that grows from the middle, on a logarithmic axis."""
    reach = 50 * max(-1, min(1, math.log(speedup, _WIDEST_BAR)))
    return f"left:{50 + min(0, reach):.0f}%;width:{abs(reach):.0f}%"


def as_text(results: Results) -> Iterator[tuple[str, str, list[str]]]:
    """For each op, its title, its table, and the lines below it."""
    speeds = speeds_of(Table([results])) if any(cell.timings or cell.not_timed for cell in results.cells) else []
    for op_speed in speeds:
        rows = [
            [at_size.size, *map(plain, _row(at_size, row, mark(row.entry.cell)))]
            for at_size in op_speed.sizes
            for row in at_size.rows
            if row.timings
        ]
        below = [at_size.caption for at_size in op_speed.sizes if at_size.threads]
        below += [
            f"Not timed at {at_size.size}, {each.entry.cell.kernel} in {each.setting}: {shorten(each.untimed, 160)}"
            for at_size in op_speed.sizes
            for each in at_size.rows
            if each.untimed
        ]
        table = tabulate(rows, ["size", *_headers(op_speed.world_size)], disable_numparse=True)
        yield f"{op_speed.op} · {op_speed.place}", table, below + [_EXPLANATION] * (op_speed is speeds[-1])


def as_markdown(table: Table) -> list[str]:
    speeds = speeds_of(table)
    blocks = ["## Speed", f"{_EXPLANATION} These are the typical sizes; the page has all."] if speeds else []
    for op_speed in (op_speed for op_speed in speeds if op_speed.typical.threads):
        at_size = op_speed.typical
        rows = [list(map(markdown, _row(at_size, each, each.headline.sign))) for each in at_size.rows if each.timings]
        blocks.append(f"### {markdown(f'{op_speed.op} · {op_speed.place}')}")
        blocks.append(markdown(f"torch {op_speed.edition.torch} on {op_speed.edition.hardware}: {at_size.shape}."))
        blocks.append(markdown_table(rows, _headers(op_speed.world_size)))
        if op_speed.left_out:
            blocks.append(markdown(f"Judged here, and not timed: {', '.join(op_speed.left_out)}."))
    return blocks


def _headers(world_size: int) -> list[str]:
    timed = [heading for phase in phases_at(world_size) for heading in (phase, "speed-up")]
    return ["kernel", "setting", "verdict", *timed, "peak", "saved", "remark"]


def _row(at_size: SizeTable, row: SpeedRow, verdict: str) -> list[str]:
    texts = [row.entry.cell.kernel, row.setting, verdict]
    for timing in map(row.timings.get, phases_at(row.entry.cell.world_size)):
        texts += [duration(timing), factor(timing.speedup)] if timing else ["", ""]
    memory = row.ranked.memory if row.ranked else None
    texts += [in_bytes(memory.peak_bytes), in_bytes(memory.saved_bytes)] if memory else ["", ""]
    best = "best" + (f", but it skipped {row.skipped}" if row.skipped else "") if row is at_size.best else ""
    return [*texts, "; ".join(filter(None, [best, at_size.oddity(row)]))]
