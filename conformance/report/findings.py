"""The faults behind a table's failing cells, each told once, in plain words."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

from conformance.report.diagnosis import explain, faults
from conformance.report.table import Edition, Entry, Table, row_order
from conformance.results.failure import Failure
from conformance.results.model import Workaround
from conformance.results.record import count
from conformance.spec.cell import STOCK

_SYMPTOMS = {
    "crash": "Crashes",
    "timeout": "Hangs",
    "runs": "Raises",
    "dtype": "Returns the wrong dtype",
    "forward": "Gives wrong values",
    "backward": "Gives wrong gradients",
    "inputs_untouched": "Overwrites what it is given",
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
}


@dataclass(eq=False)
class Finding:
    op: str
    kernel: str
    table: Table
    failures: dict[Entry, list[tuple[str, Failure]]] = field(default_factory=dict)

    @cached_property
    def example(self) -> Entry:
        """In the newest environment that has it."""
        newest = next(reversed(self.failures)).edition
        return self._plainest([entry for entry in self.failures if entry.edition is newest])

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

    @property
    def cause(self) -> str:
        check, first = (failures := self.failures[self.example])[0]
        if first.known:
            return first.known
        sentence = explain(self.example.cell, check, [failure for name, failure in failures if name == check])[0]
        return sentence + next((f". Likely: {each.likely}." for _, each in failures if each.likely), "")

    @property
    def error(self) -> str | None:
        """The exception behind a known issue, as someone who meets it would see it."""
        _, failure = self.failures[self.example][0]
        return str(failure.raised).partition("\n")[0] if failure.known and failure.raised else None

    @property
    def link(self) -> str | None:
        issues = (known for entry in self.failures for known in entry.cell.known or ())
        return next((known.link for known in issues if known.link and known.reason == self.cause), None)

    @property
    def where(self) -> str:
        modes = defaultdict(set)
        for entry in self.failures:
            modes[entry.cell.dtype].add(entry.cell.autocast)
        dtypes = defaultdict(list)
        for dtype in (dtype for dtype in self.table.dtypes if dtype in modes):
            dtypes[self._autocast_clause(modes[dtype])].append(dtype)
        devices = [device for device in self.table.devices if any(e.cell.device == device for e in self.failures)]
        fewest = min(entry.cell.world_size for entry in self.failures)
        clauses = "; ".join(f"{', '.join(names)} {clause}" for clause, names in dtypes.items())
        return f"On {', '.join(devices)}{f', from {fewest} ranks' if fewest > 1 else ''}: {clauses}"

    @property
    def remedies(self) -> list[tuple[Workaround | None, str]]:
        """Each workaround that was seen to pass, or None, with the share of the cells that this is true of."""
        cells = (entry.cell for entry in self.failures)
        found = [cell.workaround for cell in cells if cell.workaround or cell.advice_seconds]  # `bench` tries none
        counts = Counter(each and each.name for each in found)
        newest = {each and each.name: each for each in found}
        return [
            (newest[name], "" if len(counts) == 1 else f" ({number} of {count(len(found), 'cell')})")
            for name, number in sorted(counts.items(), key=lambda each: (each[0] is None, -each[1]))
        ]

    def history(self) -> Iterator[tuple[Edition, str, Entry]]:
        """What each environment that tested these cells made of them, with a cell that shows it."""
        ids = {entry.cell.id for entry in self.failures}
        tested = [entry for name in ids for entry in self.table.by_id[name] if entry.cell.status != "not_run"]
        for edition in self.table.editions:
            own = [entry for entry in tested if entry.edition is edition]
            if failing := [entry for entry in own if entry in self.failures]:
                yield edition, "fails", self._plainest(failing)
            elif own:
                passes = all(entry.cell.status == "pass" for entry in own)
                yield edition, "passes" if passes else "not seen", self._plainest(own)

    def _plainest(self, entries: Sequence[Entry]) -> Entry:
        def oddness(entry: Entry) -> tuple[object, ...]:
            cell = entry.cell
            two_halves = cell.autocast != "off" and cell.dtype != "fp32" and cell.autocast not in cell.dtype
            return cell.world_size, len(faults(cell)), two_halves, cell.id

        return min(entries, key=oddness)

    def _autocast_clause(self, modes: set[str]) -> str:
        halves = " or ".join(mode for mode in self.table.autocasts if mode in modes - {"off"})
        if "off" not in modes:
            return f"under {halves} autocast"
        if not halves:
            return "without autocast"
        return "with or without autocast" if len(modes) == 3 else f"without autocast or under {halves}"


@lru_cache(maxsize=1)
def findings_of(table: Table) -> list[Finding]:
    """The unexpected ones first; then stock PyTorch's, device by device."""
    found: dict[object, Finding] = {}
    for entry in table.entries:
        cell = entry.cell
        for fault, failures in faults(cell).items():
            finding = found.setdefault((cell.op, cell.kernel, fault), Finding(cell.op, cell.kernel, table))
            finding.failures[entry] = failures

    def order(finding: Finding) -> tuple[object, ...]:
        device = table.devices.index(finding.example.cell.device)
        return finding.known, finding.kernel != STOCK, device, *row_order(finding.op, finding.kernel)

    return sorted(found.values(), key=order)


def faultless(table: Table) -> list[str]:
    """The ops and kernels that ran and never failed."""
    ran = dict.fromkeys((entry.cell.op, entry.cell.kernel) for entry in table.entries if entry.cell.ran)
    failed = {(entry.cell.op, entry.cell.kernel) for entry in table.entries if entry.cell.failing}
    return [f"{op} · {kernel}" for op, kernel in sorted(ran) if (op, kernel) not in failed]
