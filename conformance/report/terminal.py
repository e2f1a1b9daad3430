"""Results in the terminal."""

import itertools
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from rich.console import Console
from rich.text import Text
from tabulate import tabulate

from conformance.report import escape, speed
from conformance.report.diagnosis import diagnose, group_alike, resolution_in_words
from conformance.report.grid import Grid, grids, legend, mark
from conformance.results.files import RESULTS
from conformance.results.model import TRAIT_WORDS, CellResult, Environment, Results
from conformance.results.record import count
from conformance.spec.profiles import REAL_SIZE
from conformance.spec.severity import rank

PARTIAL = "this is a partial run: --quick leaves out long sizes, special values, further ranks and some autocast cells"
_COLOURS = {r"ok\*?": "green", "FAIL|CRASH|HANG|ERROR": "bold red", "fail|crash|hang": "yellow", "n/a|-": "dim"}


def say(console: Console, text: str, style: str = "") -> None:
    """Print users' text as it is: no markup, no escape sequences, no wrapping."""
    console.print(Text(escape.plain(text), style), soft_wrap=True)


def show_paragraphs(results: Results, paragraphs: Iterable[tuple[str, str]], out: Path) -> None:
    """For a run that has no grid. Each paragraph comes with its style."""
    console = Console()
    say(console, f"{describe(results.environment)} · seed {results.seed}\n")
    for text, style in paragraphs:
        say(console, text, style)
    say(console, f"Wrote {out / RESULTS} and {out / 'index.html'}")


def show_results(console: Console, results: Results, out: Path | None, built_in: Sequence[str]) -> None:
    """`built_in` names the kernels whose unsupported cells need no explanation."""
    say(console, f"{describe(results.environment)} · seed {results.seed}\n")
    drawn = grids(results.cells)
    for grid in drawn:
        say(console, grid.title, "bold")
        table = Text(_table(grid) + "\n")
        for pattern, style in _COLOURS.items():
            table.highlight_regex(rf"(?<= )({pattern})[\^~]?(?=\s)", style)
        console.print(table, soft_wrap=True)
    visible = [cell for grid in drawn for cell in grid.cells]
    absent: dict[str | None, dict[str, None]] = {}
    for cell in (cell for cell in results.cells if cell.status == "not_run"):
        absent.setdefault(cell.reason, {})[cell.kernel] = None
    for reason, kernels in absent.items():
        say(console, f"Not run for {', '.join(kernels)}: {reason}", "dim")
    fallbacks = dict.fromkeys((cell.op, cell.kernel, operator) for cell in visible for operator in cell.fallbacks)
    for op, kernel, operator in fallbacks:
        say(console, f"{op} · {kernel}: {operator} falls back to the CPU", "dim")
    for line in _observations([cell for cell in visible if cell.kernel not in built_in]):
        say(console, line)
    for line in _passes([cell for cell in visible if cell.kernel not in built_in and cell.status == "pass"]):
        say(console, line)
    refusals = {(c.op, c.kernel): c for c in visible if c.status == "unsupported" and c.kernel not in built_in}
    for cell in refusals.values():
        say(console, f"{cell.id}, for one, is unsupported: {cell.reason}", "dim")
    if visible:
        say(console, "Columns: dtype, then autocast. A dot means that there is no such cell.", "dim")
    say(console, "   ".join(f"{text} = {meaning}" for text, meaning in legend(visible).items()) + "\n", "dim")
    for title, table_text, left_out in speed.as_text(results):
        say(console, title, "bold")
        say(console, table_text)
        say(console, "".join(f"{line}\n" for line in left_out), "dim")
    to_explain = [cell for cell in results.cells if cell.unexpected or cell.status == "error"]
    for first, *rest in group_alike(sorted(to_explain, key=lambda cell: rank(cell.severity))):
        heading, _, body = diagnose(first, out).partition("\n")
        say(console, heading, "bold red")
        say(console, f"{body}\n{_likewise(rest)}")
    say(console, tally(results), "bold")


def describe(environment: Environment) -> str:
    return f"torch {environment.packages.get('torch')} · {environment.hardware}"


def tally(results: Results) -> str:
    counts = Counter(cell.status for cell in results.cells)
    known = Counter(cell.status for cell in results.cells if cell.known)
    parts = [
        f"{counts[status]} {status.replace('_', ' ')}" + (f" ({known[status]} known)" if known[status] else "")
        for status in ("pass", "fail", "crash", "timeout", "error", "unsupported", "not_run")
        if counts[status]
    ]
    cells = count(len(results.cells), "cell")
    told = [f"{cells}: {', '.join(parts)}"] if results.cells or not results.training else []
    told += [count(len(results.training), "training")] if results.training else []
    told += [PARTIAL] * results.partial
    return "; ".join(told) + ("" if results.complete else "; the run is incomplete")


def _observations(cells: Sequence[CellResult]) -> Iterator[str]:
    """A line for each kernel."""
    by_kernel: dict[str, list[CellResult]] = {}
    for cell in (cell for cell in cells if cell.observed):
        by_kernel.setdefault(f"{cell.op} · {cell.kernel}", []).append(cell)
    for name, own in by_kernel.items():
        told = []
        for trait, words in TRAIT_WORDS.items():
            values = [cell.observed[trait] for cell in own if trait in cell.observed]
            unwanted = values.count(trait == "only_stock")
            share = f" in {unwanted} of {len(values)} cells" * (0 < unwanted < len(values))
            told += [words[(trait == "only_stock") == bool(unwanted)] + share] * bool(values)
        yield f"Observed of {name}: {'; '.join(told)}"


def _passes(cells: Sequence[CellResult]) -> Iterator[str]:
    """For each kernel: what its passes are worth, and whether they are of the size that it was written for."""
    for (op, kernel), own in itertools.groupby(cells, lambda cell: (cell.op, cell.kernel)):
        resolutions: dict[str, float] = {}
        reasons: dict[str | None, None] = {}
        for cell in own:
            reasons |= {skip.reason: None for skip in cell.skips if skip.name == REAL_SIZE and skip.reason}
            if cell.resolution is not None and cell.autocast == "off":
                resolutions[cell.dtype] = max(cell.resolution, resolutions.get(cell.dtype, 0))
        told = [f"in {dtype} it {resolution_in_words(value)}" for dtype, value in resolutions.items()]
        if told := told + list(map(str, reasons))[:1]:
            yield f"Of the passes of {op} · {kernel}: {'; '.join(told)}"


def _table(grid: Grid) -> str:
    width = max(4, *(len(mark(cell)) for cell in grid.cells))

    def spread(texts: Sequence[str]) -> str:
        return " ".join(text.ljust(width) for text in texts).rstrip()

    def marks(row: Mapping[tuple[str, str], CellResult], dtype: str) -> str:
        return spread([mark(row[dtype, mode]) if (dtype, mode) in row else "." for mode in grid.autocasts])

    headers = ["\nop", "\nkernel", *(f"{dtype}\n{spread(grid.autocasts)}" for dtype in grid.dtypes)]
    rows = [
        [*map(escape.plain, names), *(marks(row, each) for each in grid.dtypes)] for names, row in grid.rows.items()
    ]
    return tabulate(rows, headers, disable_numparse=True)


def _likewise(cells: Sequence[CellResult]) -> str:
    if not cells:
        return ""
    places = " ".join(cell.id.removeprefix(f"{cell.op}-{cell.kernel}-") for cell in cells)
    lead = f"  likewise  {len(cells)} more: "
    return textwrap.fill(places, 120, initial_indent=lead, subsequent_indent=" " * 12, break_on_hyphens=False) + "\n"
