"""The benchmark view: an op's kernels and settings side by side, at each size."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from textwrap import shorten

from tabulate import tabulate

from conformance.api.op import BENCH_SIZES
from conformance.report.escape import markdown, markdown_table, plain
from conformance.report.grid import count, mark, ranks
from conformance.report.table import Edition, Entry, Table
from conformance.results.model import Results, Timing, phases_at

_WIDEST_BAR = 16  # times faster, or slower
_EXPLANATION = (
    "Speed-up is over stock PyTorch in fp32, timed in turns with the kernel. "
    "Times are medians, ± half the interquartile range. "
    "The best is the fastest, with backward, of the kernels that pass."
)


@dataclass(eq=False)
class Entrant:
    entry: Entry
    timings: dict[str, Timing]  # by phase
    untimed: str | None

    @property
    def setting(self) -> str:
        cell = self.entry.cell
        return cell.dtype if cell.autocast == "off" else f"{cell.dtype}, autocast {cell.autocast}"

    @property
    def sound(self) -> bool:
        return self.entry.cell.status == "pass"

    @property
    def with_backward(self) -> Timing | None:
        return next((timing for phase, timing in self.timings.items() if phase != "forward"), None)

    @property
    def speedup(self) -> float:
        return self.with_backward.speedup if self.with_backward else 0.0

    @cached_property
    def error(self) -> float | None:
        """The largest relative error among the outputs and gradients, on the op's first profile."""
        cell = self.entry.cell
        plainest = next(iter(cell.profiles), None)
        checks = [cell.checks[name] for name in ("forward", "backward") if name in cell.checks]
        errors = [each.relative for check in checks for each in check.measurements if each.profile == plainest]
        return None if None in errors else max((error or 0.0 for error in errors), default=None)


@dataclass
class Race:
    """The entrants at one size, fastest first, with those that fail after all that pass."""

    size: str
    threads: int  # 0 if nothing was timed
    entrants: list[Entrant]

    @property
    def best(self) -> Entrant | None:
        return next((each for each in self.entrants if each.sound and each.with_backward), None)

    @cached_property
    def phases(self) -> list[str]:
        return sorted({phase for each in self.entrants for phase in each.timings})

    @cached_property
    def shape(self) -> str:
        shapes = [shape_of(timing) for each in self.entrants for timing in each.timings.values()]
        return max(shapes, key=shapes.count, default="")

    @property
    def caption(self) -> str:
        return f"{self.size}: {self.shape}; {count(self.threads, 'thread')}" if self.threads else self.size

    def oddity(self, entrant: Entrant) -> str:
        """What sets an entrant's figures apart from the caption's."""
        timings = entrant.timings.values()
        notes = [shape_of(each) for each in timings if shape_of(each) != self.shape]
        notes += [f"against the {each.control}" for each in timings if each.control != "stock"]
        return "; ".join(dict.fromkeys(notes))


@dataclass
class Board:
    edition: Edition
    op: str
    device: str
    world_size: int
    races: list[Race]

    @property
    def place(self) -> str:
        return f"{self.device} · {ranks(self.world_size)}"

    @property
    def typical(self) -> Race:
        return max(self.races, key=lambda race: (race.threads > 0, race.size == "typical"))


def boards_of(table: Table) -> list[Board]:
    groups: dict[tuple[Edition, str, str, int], list[Entry]] = {}
    for entry in (entry for entry in table.entries if entry.cell.timings or entry.cell.untimed):
        groups.setdefault((entry.edition, entry.cell.op, entry.cell.device, entry.cell.world_size), []).append(entry)
    boards = [Board(*key, list(_races(entries))) for key, entries in groups.items()]
    return sorted(boards, key=lambda board: (table.devices.index(board.device), board.world_size, board.op))


def _races(entries: list[Entry]) -> Iterator[Race]:
    timed = {(timing.size, timing.threads) for entry in entries for timing in entry.cell.timings}
    left_out = {name.partition(" ")[0] for entry in entries for name in entry.cell.untimed}
    timed |= {(size, 0) for size in left_out - {size for size, _ in timed}}
    order = {size: index for index, size in enumerate(BENCH_SIZES)}
    for size, threads in sorted(timed, key=lambda each: (order.get(each[0], len(order)), each)):
        entrants = []
        for entry in entries:
            timings = {each.phase: each for each in entry.cell.timings if (each.size, each.threads) == (size, threads)}
            reasons = [reason for name, reason in entry.cell.untimed.items() if name.startswith(f"{size} ")]
            if timings or reasons:
                entrants.append(Entrant(entry, timings, reasons[0] if reasons else None))
        yield Race(size, threads, sorted(entrants, key=lambda each: (not each.sound, -each.speedup)))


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
    """For each board, its title, its table, and the lines below it."""
    boards = boards_of(Table([results])) if any(cell.timings or cell.untimed for cell in results.cells) else []
    for board in boards:
        rows = [
            [race.size, *map(plain, _row(race, entrant, mark(entrant.entry.cell)))]
            for race in board.races
            for entrant in race.entrants
            if entrant.timings
        ]
        below = [race.caption for race in board.races if race.threads]
        below += [
            f"Not timed at {race.size}, {each.entry.cell.kernel} in {each.setting}: {shorten(each.untimed, 160)}"
            for race in board.races
            for each in race.entrants
            if each.untimed
        ]
        table = tabulate(rows, ["size", *_headers(board.world_size)], disable_numparse=True)
        yield f"{board.op} · {board.place}", table, below + [_EXPLANATION] * (board is boards[-1])


def as_markdown(table: Table) -> list[str]:
    boards = boards_of(table)
    blocks = ["## Speed", f"{_EXPLANATION} These are the typical sizes; the page has all."] if boards else []
    for board in (board for board in boards if board.typical.threads):
        race = board.typical
        rows = [list(map(markdown, _row(race, each, each.entry.sign))) for each in race.entrants if each.timings]
        blocks.append(f"### {markdown(f'{board.op} · {board.place}')}")
        blocks.append(markdown(f"torch {board.edition.torch} on {board.edition.hardware}: {race.shape}."))
        blocks.append(markdown_table(rows, _headers(board.world_size)))
    return blocks


def _headers(world_size: int) -> list[str]:
    timed = [heading for phase in phases_at(world_size) for heading in (phase, "speed-up")]
    return ["kernel", "setting", "verdict", *timed, "peak", "saved", ""]


def _row(race: Race, entrant: Entrant, verdict: str) -> list[str]:
    row = [entrant.entry.cell.kernel, entrant.setting, verdict]
    for timing in map(entrant.timings.get, phases_at(entrant.entry.cell.world_size)):
        row += [duration(timing), factor(timing.speedup)] if timing else ["", ""]
    memory = entrant.with_backward.memory if entrant.with_backward else None
    row += [in_bytes(memory.peak_bytes), in_bytes(memory.saved_bytes)] if memory else ["", ""]
    return [*row, "; ".join(filter(None, ["best" * (entrant is race.best), race.oddity(entrant)]))]
