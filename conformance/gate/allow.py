"""The allow file: the changes that a pull request intends."""

from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, model_validator

from conformance.gate.changes import Change, Comparison, Regression
from conformance.matrix.document import Document
from conformance.matrix.schema import OneOrMore, Selector


class Approval(Selector):
    """It names cells by `cell`, or by `op`, `kernel`, `dtype`, `autocast`, `device` and `world_size`."""

    cell: OneOrMore[str] | None = None  # ids or patterns
    # The kinds of change. Without it, the entry approves every kind.
    change: OneOrMore[Annotated[Regression, BeforeValidator(lambda name: str(name).lower())]] | None = None
    reason: str = "no reason given"

    @model_validator(mode="after")
    def _names_cells(self) -> "Approval":
        if not any(getattr(self, key) for key in ("cell", *Selector.model_fields)):
            raise ValueError("this entry names no cell or axis, so it would approve a change in every cell")
        return self

    def approves(self, change: Change) -> bool:
        name = change.cell.id
        return (
            change.kind != "not_judged"
            and (self.change is None or change.kind in self.change)
            and self.selects(change.cell)
            and any(name == pattern or fnmatchcase(name, pattern) for pattern in self.cell or [name])
        )


def _by_id(entry: object) -> object:
    return {"cell": entry} if isinstance(entry, str) else entry


def _entries(document: Document) -> list[Approval]:
    return document.validate(list[Annotated[Approval, BeforeValidator(_by_id)]], empty=[])


def apply_allow_file(comparison: Comparison, path: Path, spent_path: Path | None) -> None:
    """An entry that the file at `spent_path` has too was meant for an earlier change."""
    document = Document.read(path)
    entries, spent = _entries(document), _entries(Document.read(spent_path)) if spent_path else []
    blocking = [change for change in comparison.changes if change.blocks]
    for index, entry in enumerate(entries):
        approved = [change for change in blocking if entry not in spent and entry.approves(change)]
        for change in approved:
            change.allowed = entry.reason
        if not approved:
            comparison.notes.append(f"The entry at {path.name}:{document.lines[index,]} approves nothing; remove it.")
