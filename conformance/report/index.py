"""What the page's filters choose among: cells, sightings of a fault in a cell, and trainings.

Each is a numbered record. A part of the page lists the records that it is true of, and shows while one of them does.
"""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from conformance.report.findings import Finding
from conformance.report.grid import was_called
from conformance.report.recipes import recipes_meeting, recipes_of
from conformance.report.sweep import accuracy
from conformance.report.table import Edition, Entry, Table
from conformance.results.failure import Failure
from conformance.results.model import CellResult, TrainingResult

_BLANK: dict[str, Hashable] = {
    **dict.fromkeys(("kind", "op", "kernel", "dtype", "autocast", "device", "world_size", "edition", "figure"), ""),
    **dict.fromkeys(("states", "recipes", "borrowed", "texts", "messages"), ()),
}


class Index:
    def __init__(self, table: Table, findings: Sequence[Finding]) -> None:
        self._table = table
        self._numbers: dict[Hashable, int] = {}
        self._records: list[dict[str, Hashable]] = []
        texts: dict[Entry, list[str]] = {}
        for finding in findings:
            text = f"{finding.symptom} {finding.cause}"
            for gravity, entries in finding.gravities.items():
                for entry in entries:
                    texts.setdefault(entry, []).append(text)
                    self._add_sighting(finding, entry, gravity.severity or "everyday", text)
        for entry in (*table.entries, *table.swept):
            self._add_cell(entry, texts.get(entry, ()))
        for edition in table.editions:
            for run in edition.results.training:
                self._add_training(edition, run)

    def of(self, entries: Iterable[Entry | TrainingResult], finding: Finding | None = None) -> str:
        """The numbers of these cells or trainings, or of the finding's sightings in them."""
        return " ".join(str(self._numbers[id(entry), finding]) for entry in entries)

    def as_json(self) -> dict[str, Any]:
        """By field, its distinct values and which of them each record has."""
        fields = {}
        for name in _BLANK:
            values: dict[Hashable, int] = {}
            chosen = [values.setdefault(record[name], len(values)) for record in self._records]
            fields[name] = {"values": list(values), "chosen": chosen}
        return fields

    def _add(self, subject: object, finding: Finding | None, **fields: Hashable) -> None:
        self._numbers[id(subject), finding] = len(self._records)
        self._records.append(_BLANK | fields)

    def _axes(self, entry: Entry) -> dict[str, Any]:
        cell = entry.cell
        return {
            name: str(getattr(cell, name)) for name in ("op", "kernel", "dtype", "autocast", "device", "world_size")
        } | {
            "edition": self._table.editions.index(entry.edition),
            "recipes": tuple(recipes_of(cell, self._table.ops.get(cell.op))),
        }

    def _add_cell(self, entry: Entry, texts: Iterable[str]) -> None:
        cell = entry.cell
        flags = {"fail": cell.failing, "everyday": cell.failing and not cell.severity, "ran": cell.ran}
        flags["called"] = was_called(cell) and cell.status != "error"
        self._add(
            entry,
            None,
            kind="operator" if cell.is_swept else "cell",
            states=(*entry.classes.split(), *(name for name, is_so in flags.items() if is_so)),
            texts=tuple(texts),
            messages=_errors(failure for _, failure in cell.failures()) + _refusals(cell),
            figure=accuracy(entry) if cell.is_swept else "",
            **self._axes(entry),
        )

    def _add_sighting(self, finding: Finding, entry: Entry, severity: str, text: str) -> None:
        failures = finding.failures[entry]
        flags = {
            entry.cell.status: failures[0][1].fatal,
            "workaround": finding.cure_in(entry),
            "unexpected": not finding.known,
            "changed": entry.changed_from,
        }
        self._add(
            entry,
            finding,
            kind="sighting",
            states=("fail", severity, *(name for name, is_so in flags.items() if is_so)),
            borrowed=tuple(recipes_meeting(self._table, entry, {check for check, _ in failures})),
            texts=(text,),
            messages=_errors(failure for _, failure in failures),
            **self._axes(entry),
        )

    def _add_training(self, edition: Edition, run: TrainingResult) -> None:
        self._add(
            run,
            None,
            kind="training",
            device=run.device,
            world_size=str(run.world_size),
            edition=self._table.editions.index(edition),
            states=(run.status,),
            recipes=(run.recipe,),
            texts=(f"training {run.model} {run.recipe}",),
        )


def _errors(failures: Iterable[Failure]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(str(each.raised or each.message) for each in failures if each.fatal or each.raised))


def _refusals(cell: CellResult) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(str, filter(None, [cell.refusal, *(skip.refusal for skip in cell.skips)]))))
