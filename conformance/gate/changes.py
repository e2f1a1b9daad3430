"""What the gate can say of a cell."""

from dataclasses import dataclass
from typing import Literal

from conformance.results.model import CellResult, Results

Regression = Literal[
    "regressed",
    "new_failure",
    "fails_differently",
    "dtype_changed",
    "error_grew",
    "coverage_lost",
    "slower",
    "not_repeatable",
    "not_batch_invariant",
    "only_stock",
]
Kind = Regression | Literal["not_judged", "fixed", "improved", "trait_gained", "added", "not_compared"]

HEADINGS: dict[Kind, str] = {
    "regressed": "No longer passes",
    "new_failure": "Fails, and did not run before",
    "fails_differently": "Fails in a new way",
    "dtype_changed": "A dtype changed",
    "error_grew": "An error grew",
    "coverage_lost": "Tested before, and not now",
    "slower": "Slower",
    "not_repeatable": "No longer bitwise repeatable",
    "not_batch_invariant": "No longer batch-invariant",
    "only_stock": "Now only calls the stock op",
    "not_judged": "The suite could not judge it",
    "fixed": "Fixed",
    "improved": "Fails in fewer ways",
    "trait_gained": "Behaves better",
    "added": "New, and passes",
    "not_compared": "Fails only what the other version of the suite did not test",
}
_HARMLESS = ("fixed", "improved", "trait_gained", "added", "not_compared")


@dataclass
class Change:
    cell: CellResult  # from NEW, unless it has vanished
    kind: Kind
    detail: str
    allowed: str | None = None  # the reason of the entry that approves it

    @property
    def blocks(self) -> bool:
        return self.kind not in _HARMLESS and self.allowed is None


@dataclass
class Comparison:
    base: Results
    new: Results
    changes: list[Change]
    objections: list[str]  # to NEW as a whole; no allow file approves these
    notes: list[str]

    @property
    def passes(self) -> bool:
        return not self.objections and not any(change.blocks for change in self.changes)
