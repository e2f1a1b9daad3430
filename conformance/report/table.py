"""The published table: the cells of many environments, side by side."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

from packaging.version import InvalidVersion, Version

from conformance.report.gravity import SEVERITY_WORDS, Gravity
from conformance.report.grid import idle_reason, ranks, row_of, was_called, why_idle
from conformance.results.merge import setting
from conformance.results.model import CellResult, Hardware, Results
from conformance.spec import axes
from conformance.spec.cell import STOCK
from conformance.spec.severity import Severity

Key = TypeVar("Key", bound=Hashable)
# Each has a sign of its own, so that none is told by colour alone.
STATES = {
    "pass": ("✓", "passes"),
    "partial": ("✓*", "passes, with something skipped"),
    "workaround": ("→✓", "fails; works with a workaround"),
    "fail": ("", "fails"),
    "crash": ("crash", "crashes"),
    "timeout": ("hang", "hangs"),
    "unsupported": ("n/a", "unsupported"),
    "not_run": ("–", "not run"),
    "error": ("error", "the suite failed"),
}
_FAILS: dict[Severity, tuple[str, str]] = {
    "everyday": ("✗", "fails on ordinary inputs: every day, or on the condition that its finding names"),
    "at_scale": ("◐", "fails at scale: on ordinary values, from some size on"),
    "extreme": ("○", "fails only at extremes: on huge, tiny, wholly masked or non-finite values"),
}


@dataclass(eq=False)
class Edition:
    """One environment's results."""

    results: Results
    torch: str  # its version
    label: str = ""  # that, and whatever else sets it apart
    anchor: str = ""  # follows a cell's id in a link
    is_of_older_suite: bool = False

    @property
    def hardware(self) -> Hardware:
        return self.results.environment.hardware


@dataclass(eq=False)
class Entry:
    """One cell in one environment."""

    cell: CellResult
    edition: Edition
    changed_from: "Entry | None" = None
    twin: "Entry | None" = None  # for a benchmark's copy of a cell, the one in the grid

    @property
    def anchor(self) -> str:
        return self.cell.id + self.edition.anchor

    @cached_property
    def state(self) -> str:
        if self.cell.status == "fail" and self.cell.workaround:
            return "workaround"
        return "partial" if self.cell.status == "pass" and self.cell.skips else self.cell.status

    @property
    def sign(self) -> str:
        return (
            _FAILS[self.cell.severity or "everyday"][0] * (self.cell.status == "fail")
            + STATES[self.state][0]
            + "!" * self.cell.unexpected
            + "▲" * bool(self.changed_from)
        )

    @cached_property
    def meaning(self) -> str:
        cell = self.cell
        how = f" {SEVERITY_WORDS[cell.severity]}" if cell.severity else ""
        faults = (Gravity.of((cell, *each) for each in failures) for failures in cell.faults().values())
        conditions = dict.fromkeys(each.when for each in faults if each.severity == "everyday")
        if conditions and all(conditions):
            how = f" when {', or when '.join(conditions)}"
        verb, semicolon, rest = STATES[self.state][1].partition(";")
        return verb + how + semicolon + rest

    @property
    def classes(self) -> str:
        cell = self.cell
        flags = {"unexpected": cell.unexpected, "changed": self.changed_from}
        return " ".join([self.state, *filter(None, [cell.severity]), *(name for name, is_so in flags.items() if is_so)])


Row = dict[tuple[str, str], Entry]  # by dtype and autocast


@dataclass
class Section:
    """One device and world size."""

    device: str
    world_size: int
    idle: bool  # it holds the kernels that ran in none of their cells here
    kernels: dict[tuple[str, str], dict[Edition, Row]] = field(default_factory=dict)

    @property
    def title(self) -> str:
        return f"{self.device} · {ranks(self.world_size)}"

    @property
    def entries(self) -> list[Entry]:
        return [entry for rows in self.kernels.values() for row in rows.values() for entry in row.values()]

    @cached_property
    def absence(self) -> str | None:
        """Why nothing here ran, if nothing did."""
        return why_idle([entry.cell for entry in self.entries]) if self.idle else None

    @property
    def absent_kernels(self) -> dict[str, dict[str, list[Entry]]]:
        """The same, by reason and kernel."""
        by_reason = grouped(self.entries, lambda entry: idle_reason(entry.cell))
        return {reason: grouped(own, lambda entry: entry.cell.kernel) for reason, own in by_reason.items()}


class Table:
    def __init__(self, runs: Sequence[Results]) -> None:
        versions = (Edition(run, _torch_version(run)) for run in runs)
        self.editions = sorted(versions, key=_age)
        self.ops = {op: notes for edition in self.editions for op, notes in edition.results.ops.items()}
        every = _entries(self.editions)
        self.swept = [entry for entry in every if entry.cell.is_swept]
        self.entries_and_copies = [entry for entry in every if not entry.cell.is_swept]
        for cell in (entry.cell for entry in self.entries_and_copies):
            if cell.failing and not cell.severity and cell.op in self.ops:  # an older release made it
                cell.grade(self.ops[cell.op].severities)
        _find_twins(self.entries_and_copies)
        self.entries = [entry for entry in self.entries_and_copies if not entry.twin]
        _name(self.editions, [*self.entries, *self.swept])
        _mark_changes([*self.entries, *self.swept])
        self.by_id: dict[str, list[Entry]] = defaultdict(list)
        for entry in (*self.entries, *self.swept):
            self.by_id[entry.cell.id].append(entry)
        self._rows = grouped(self.entries, lambda entry: (entry.edition, row_of(entry.cell)))
        self.dtypes = self._values("dtype", axes.DTYPES)
        self.autocasts = self._values("autocast", axes.AUTOCAST)
        self.devices = self._values("device", axes.DEVICES)
        sections: dict[tuple[str, int, bool], Section] = {}
        busy = {row_of(entry.cell) for entry in self.entries if was_called(entry.cell)}
        for entry in sorted(self.entries, key=lambda entry: row_order(entry.cell.op, entry.cell.kernel)):
            cell = entry.cell
            place = (cell.device, cell.world_size, row_of(cell) not in busy)
            section = sections.setdefault(place, Section(*place))
            rows = section.kernels.setdefault((cell.op, cell.kernel), {})
            rows.setdefault(entry.edition, {})[cell.dtype, cell.autocast] = entry
        self.sections = sorted(
            sections.values(), key=lambda each: (each.idle, self.devices.index(each.device), each.world_size)
        )

    def row_with(self, entry: Entry) -> list[Entry]:
        """The cells that differ from it only in dtype and autocast."""
        return self._rows[entry.edition, row_of(entry.cell)]

    @property
    def columns(self) -> list[tuple[str, str]]:
        return [(dtype, mode) for dtype in self.dtypes for mode in self.autocasts]

    @property
    def legend(self) -> list[tuple[str, str, str]]:
        """The state, sign and meaning of all that the table shows."""
        entries = [*self.entries, *self.swept]
        used = {entry.state for entry in entries}
        failing = {entry.cell.severity or "everyday" for entry in entries if entry.cell.status == "fail"}
        legend: list[tuple[str, str, str]] = []
        for state in STATES:
            if state == "fail":
                legend += [(severity, *_FAILS[severity]) for severity in _FAILS if severity in failing]
            elif state in used:
                legend.append((state, *STATES[state]))
        if any(entry.cell.unexpected for entry in entries):
            legend.append(("unexpected", "!", "no known issue covers it"))
        if any(entry.changed_from for entry in entries):
            legend.append(("changed", "▲", "changed in this version"))
        return legend

    def _values(self, axis: str, usual: Sequence[str]) -> list[str]:
        used = dict.fromkeys(getattr(entry.cell, axis) for entry in self.entries)
        return [value for value in dict.fromkeys([*usual, *used]) if value in used]


def grouped(entries: Iterable[Entry], key: Callable[[Entry], Key]) -> dict[Key, list[Entry]]:
    groups: dict[Key, list[Entry]] = {}
    for entry in entries:
        groups.setdefault(key(entry), []).append(entry)
    return groups


def plainest_first(entries: Iterable[Entry]) -> list[Entry]:
    def oddness(entry: Entry) -> tuple[object, ...]:
        cell = entry.cell
        two_halves = cell.autocast != "off" and cell.dtype != "fp32" and cell.autocast not in cell.dtype
        return cell.world_size, len(cell.faults()), two_halves, cell.id

    return sorted(entries, key=oddness)


def lineage(entry: Entry) -> tuple[object, ...]:
    """Two entries that share this differ only in their packages' versions."""
    return entry.cell.id, entry.edition.hardware, entry.edition.results.seed, entry.edition.results.suite_version


def _entries(editions: Sequence[Edition]) -> list[Entry]:
    """Without the cells of a device that one machine lacked, where another has run on it."""
    used = {edition: {cell.device for cell in edition.results.cells if was_called(cell)} for edition in editions}
    elsewhere = {cell.id for edition in editions for cell in edition.results.cells if cell.device in used[edition]}
    return [
        Entry(cell, edition)
        for edition in editions
        for cell in edition.results.cells
        if cell.device in used[edition] or cell.id not in elsewhere or not edition.results.complete
    ]


def _find_twins(entries: Sequence[Entry]) -> None:
    """`bench` judges its cells again, and looks for no workaround."""
    benchmarks = {entry.edition for entry in entries if entry.cell.timings}
    judged = (entry for entry in entries if entry.edition not in benchmarks and entry.cell.status != "not_run")
    by_place = {(entry.cell.id, entry.edition.torch, entry.edition.hardware): entry for entry in judged}
    for entry in (entry for entry in entries if entry.edition in benchmarks):
        entry.twin = by_place.get((entry.cell.id, entry.edition.torch, entry.edition.hardware))


def row_order(op: str, kernel: str) -> tuple[object, ...]:
    return op, kernel != STOCK


def _torch_version(results: Results) -> str:
    version = results.environment.packages.get("torch", "unknown")
    return re.sub(r"\+(cpu|cu\d+|rocm[\d.]+|xpu)$", "", version)


def _age(edition: Edition) -> tuple[object, ...]:
    packages = sorted(edition.results.environment.packages.items())
    return _sortable(edition.torch), [(name, _sortable(version)) for name, version in packages]


def _sortable(version: str) -> Version:
    try:
        return Version(version)
    except InvalidVersion:
        return Version("0")


def _name(editions: Sequence[Edition], entries: Sequence[Entry]) -> None:
    """Environments need telling apart only where they share a cell, and so a row."""
    cells = {edition: [entry.cell for entry in entries if entry.edition is edition] for edition in editions}
    tested = {each: {cell.id for cell in cells[each] if cell.status != "not_run"} for each in editions}
    newest_suite = max((_sortable(edition.results.suite_version) for edition in editions), default=None)
    machines = Counter(edition.hardware for edition in editions)
    taken: dict[str, set[str]] = defaultdict(set)  # the cell ids under each anchor
    for edition in editions:
        own = setting(edition.results)
        rivals = [
            setting(other.results)
            for other in editions
            if (other.torch, other.hardware) == (edition.torch, edition.hardware) and tested[other] & tested[edition]
        ]
        del own["suite version"]
        apart = [f"{key} {value}" for key, value in own.items() if any(rival.get(key) != value for rival in rivals)]
        edition.is_of_older_suite = _sortable(edition.results.suite_version) != newest_suite
        if edition.is_of_older_suite:
            apart.append(f"suite {edition.results.suite_version}")
        usual = machines[edition.hardware] > len(editions) / 2
        edition.label = ", ".join([edition.torch, *([] if usual else [_short_hardware(edition, machines)]), *apart])
        if len(editions) > 1:
            ids = {cell.id for cell in cells[edition]}
            anchors = (f"@{edition.torch}" + (f"-{number}" if number > 1 else "") for number in itertools.count(1))
            edition.anchor = next(anchor for anchor in anchors if not taken[anchor] & ids)
            taken[edition.anchor] |= ids


def _short_hardware(edition: Edition, machines: Iterable[Hardware]) -> str:
    """The GPU or else the processor, if that tells the machines apart."""
    name = edition.results.environment.gpu or edition.results.environment.cpu
    unique = sum(name in str(machine) for machine in machines) == 1
    return re.sub(r"\((R|TM)\)| Processor| CPU(?= @)", "", name) if unique else str(edition.hardware)


def _mark_changes(entries: Sequence[Entry]) -> None:
    """Against the version before, with the same hardware, seed and suite: anything else is no change in torch."""
    latest: dict[tuple[object, ...], Entry] = {}
    for entry in (entry for entry in entries if entry.cell.status not in ("not_run", "error")):
        key = lineage(entry)
        earlier, latest[key] = latest.get(key), entry
        if earlier and _outcome(earlier.cell) != _outcome(entry.cell):
            entry.changed_from = earlier


def _outcome(cell: CellResult) -> tuple[object, ...]:
    return cell.status, {failures[0][0] for failures in cell.faults().values()}
