"""The faults behind a table's failing cells, each told once, in plain words."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

from conformance.report.cures import Cure, cures_of
from conformance.report.diagnosis import explain
from conformance.report.gravity import Gravity
from conformance.report.grid import was_called
from conformance.report.history import history_of
from conformance.report.table import Entry, Table, grouped, plainest_first
from conformance.results.failure import Failure, Workaround, gist
from conformance.results.model import KnownAs
from conformance.spec.cell import STOCK

DOCUMENTED = "Its makers document this as expected."
_SYMPTOMS = {
    "crash": "Crashes",
    "timeout": "Hangs",
    "runs": "Raises",
    "dtype": "Returns the wrong dtype",
    "forward": "Gives wrong values",
    "backward": "Gives wrong gradients",
    "inputs_untouched": "Overwrites what it is given",
    "in_bounds": "Writes out of bounds",
    "grad_dtype": "Loses precision in its gradients' dtype",
    "strided": "Goes wrong on strided tensors",
    "second_backward": "Goes wrong in a second backward",
    "loss_scale": "Gives wrong gradients under a loss scale",
    "no_grad": "Goes wrong under no_grad",
    "frozen": "Goes wrong with frozen tensors",
    "checkpoint": "Goes wrong under checkpointing",
    "ranks": "Goes wrong across ranks",
    "side_stream": "Goes wrong on a side stream",
    "other_device": "Goes wrong when another device is current",
    "fsdp2": "Goes wrong under FSDP2",
    "grad_scaler": "Misleads GradScaler",
    "between_calls": "Carries something over between calls",
    "nan_and_inf": "Hides a NaN or an infinity",
}


@dataclass(frozen=True)
class Place:
    """Such as "On cpu: fp16, bf16 without autocast."."""

    lead: str
    dtypes: dict[str, list[Entry]]
    autocast: str

    @property
    def entries(self) -> list[Entry]:
        return [entry for entries in self.dtypes.values() for entry in entries]

    @property
    def single_modes(self) -> dict[str, list[Entry]]:
        """What stands for `autocast` when the filters leave one mode."""
        return grouped(self.entries, lambda entry: _autocast_clause([entry.cell.autocast]))

    def __str__(self) -> str:
        return f"{self.lead}: {', '.join(self.dtypes)} {self.autocast}."


@dataclass(eq=False)
class Finding:
    """Its parts come with the cells that they are true of, so that the page's filters can choose among them."""

    op: str
    table: Table
    failures: dict[Entry, list[tuple[str, Failure]]] = field(default_factory=dict)

    @cached_property
    def example(self) -> Entry:
        """In the newest environment that has it."""
        newest = next(reversed(self.failures)).edition
        return plainest_first(entry for entry in self.failures if entry.edition is newest)[0]

    @property
    def known(self) -> bool:
        return self.failures[self.example][0][1].known is not None

    @property
    def symptom(self) -> str:
        check, failure = self.failures[self.example][0]
        if failure.fatal:
            return _SYMPTOMS.get(self.example.cell.status, _SYMPTOMS["runs"])
        where = " in backward" if check == "runs" and failure.phase == "backward" else ""
        return _SYMPTOMS.get(check, f"Fails the check {check}") + where

    @cached_property
    def cause(self) -> str:
        check, first = (failures := self.failures[self.example])[0]
        if first.known:
            return first.known
        sentence = explain(self.example.cell, check, [failure for name, failure in failures if name == check])[0]
        return sentence + next((f". Likely: {each.likely}." for _, each in failures if each.likely), "")

    @cached_property
    def kernels(self) -> dict[str, list[Entry]]:
        return grouped(sorted(self.failures, key=lambda each: each.cell.kernel != STOCK), lambda each: each.cell.kernel)

    @cached_property
    def gravities(self) -> dict[Gravity, list[Entry]]:
        """Worst first. World sizes count as one, since the size where it starts is sought with one rank."""

        def setting(entry: Entry) -> Hashable:
            return entry.edition, entry.cell.kernel, entry.cell.device, entry.cell.dtype, entry.cell.autocast

        found: dict[Gravity, list[Entry]] = defaultdict(list)
        for entries in grouped(self.failures, setting).values():
            gravity = Gravity.of((entry.cell, *each) for entry in entries for each in self.failures[entry])
            found[
                next((each for each in found if (str(each), each.when) == (str(gravity), gravity.when)), gravity)
            ] += entries
        return dict(sorted(found.items(), key=lambda each: each[0].order))

    def order(self, gravity: Gravity) -> tuple[object, ...]:
        """The unexpected ones first, and then stock PyTorch's; of those, the worst."""
        return self.known, STOCK not in self.kernels, gravity.order, self.op

    @property
    def errors(self) -> dict[str, list[Entry]]:
        """The exceptions behind a known issue, as someone who meets them would see them."""
        raising = (entry for entry in reversed(self.failures) if self.known and self.failures[entry][0][1].raised)
        return grouped(raising, lambda entry: str(self.failures[entry][0][1].raised).partition("\n")[0])

    @property
    def issue(self) -> KnownAs | None:
        issues = (known for entry in self.failures for known in entry.cell.known or ())
        return next((known for known in issues if known.reason == self.cause), None)

    @property
    def places(self) -> list[Place]:
        found = []
        for device, on_device in self.devices.items():
            by_clause: dict[str, dict[str, list[Entry]]] = defaultdict(dict)
            for dtype, entries in self._by_dtype(on_device).items():
                modes = {entry.cell.autocast for entry in entries}
                by_clause[_autocast_clause([mode for mode in self.table.autocasts if mode in modes])][dtype] = entries
            fewest = min(entry.cell.world_size for entry in on_device)
            lead = f"On {device}{f', from {fewest} ranks' if fewest > 1 else ''}"
            found += [Place(lead, dtypes, clause) for clause, dtypes in by_clause.items()]
        return found

    def cure_in(self, entry: Entry) -> Workaround | None:
        return entry.cell.workaround or next(filter(None, (each.workaround for _, each in self.failures[entry])), None)

    @cached_property
    def cures(self) -> list[Cure]:
        return cures_of({entry: self.cure_in(entry) for entry in self.failures})

    @cached_property
    def history(self) -> dict[str, dict[str, list[Entry]]]:
        return history_of(self.table, self.failures)

    @property
    def devices(self) -> dict[str, list[Entry]]:
        return grouped(self.failures, lambda entry: entry.cell.device)

    def tested(self, device: str, torch: str) -> list[Entry]:
        """Its cells that ran there, whatever came of them."""
        ran = (entry for outcomes in self.history.values() for entries in outcomes.values() for entry in entries)
        return [entry for entry in ran if (entry.cell.device, entry.edition.torch) == (device, torch)]

    def _by_dtype(self, entries: Iterable[Entry]) -> dict[str, list[Entry]]:
        groups = grouped(entries, lambda entry: entry.cell.dtype)
        return {dtype: groups[dtype] for dtype in self.table.dtypes if dtype in groups}


def _autocast_clause(modes: Sequence[str]) -> str:
    halves = " or ".join(mode for mode in modes if mode != "off")
    if "off" not in modes:
        return f"under {halves} autocast"
    if not halves:
        return "without autocast"
    return "with or without autocast" if len(modes) == 3 else f"without autocast or under {halves}"


@dataclass(frozen=True)
class Refusal:
    """An error with which a kernel turns down dtypes that it need not take."""

    entries: list[Entry]
    accepted: dict[Entry, list[Entry]]  # cells with the same dtypes under autocast, each with those that it answers

    @property
    def dtypes(self) -> dict[str, list[Entry]]:
        return grouped(self.entries, lambda entry: entry.cell.dtype)

    @property
    def versions(self) -> dict[str, list[Entry]]:
        return grouped(reversed(self.entries), lambda entry: entry.edition.label)

    @property
    def errors(self) -> dict[str, list[Entry]]:
        return grouped(self.entries, lambda entry: str(entry.cell.refusal).partition("\n")[0])


@lru_cache(maxsize=1)
def findings_of(table: Table) -> list[Finding]:
    """The kernels that share a known issue share its finding."""
    found: dict[object, Finding] = {}
    for entry in table.entries:
        cell = entry.cell
        for fault, failures in cell.faults().items():
            key = (cell.op, fault, None if failures[0][1].known else cell.kernel)
            found.setdefault(key, Finding(cell.op, table)).failures[entry] = failures
    return sorted(found.values(), key=lambda finding: finding.order(next(iter(finding.gravities))))


def refusals_of(table: Table) -> list[Refusal]:
    def under_autocast(entry: Entry) -> list[Entry]:
        cell = entry.cell
        half = min(cell.dtype.split("+"), key=lambda dtype: dtype == "fp32")
        others = table.by_id.get(f"{cell.op}-{cell.kernel}-{cell.dtype}-{half}-{cell.device}-{cell.world_size}", [])
        ran = (other for other in others if other.edition is entry.edition and other.cell.ran)
        return [other for other in ran if not any(failure.raised for _, failure in other.cell.failures())]

    def accepted(entries: list[Entry]) -> dict[Entry, list[Entry]]:
        answers = grouped(entries, lambda entry: next(iter(under_autocast(entry)), None))
        return {answer: own for answer, own in answers.items() if answer}

    refusing = (entry for entry in reversed(table.entries) if entry.cell.refusal)
    groups = grouped(refusing, lambda e: (e.cell.op, e.cell.kernel, e.cell.device, gist(str(e.cell.refusal))))
    ordered = sorted(groups.items(), key=lambda each: (each[0][1] != STOCK, each[0]))
    return [Refusal(entries, accepted(entries)) for _, entries in ordered]


def faultless(table: Table) -> list[str]:
    """The ops and kernels that ran and never failed, with the only devices of which that says anything."""
    ran = grouped(
        (entry for entry in table.entries if entry.cell.ran), lambda entry: (entry.cell.op, entry.cell.kernel)
    )
    return [
        f"{op} · {kernel} (run on {', '.join(sorted({entry.cell.device for entry in entries}))})"
        for (op, kernel), entries in sorted(ran.items())
        if not any(entry.cell.failing for entry in entries)
    ]


def never_run(table: Table) -> dict[str, list[str]]:
    """For each device, the ops that no kernel ran there."""
    called = {(entry.cell.device, entry.cell.op) for entry in table.entries if was_called(entry.cell)}
    ops = sorted({entry.cell.op for entry in table.entries})
    missing = {device: [op for op in ops if (device, op) not in called] for device in table.devices}
    return {device: own for device, own in missing.items() if own}
