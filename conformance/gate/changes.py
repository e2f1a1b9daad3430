"""What the gate can say of a cell."""

from dataclasses import dataclass
from typing import Literal

from conformance.results.model import CellResult, Results

Regression = Literal[
    "regressed",  # A cell goes from `pass` to any other status.
    "new_failure",  # A cell that is new, or was `unsupported` or `not_run`, now fails.
    # A failing cell fails on another check, profile, tensor or rank, raises another error, or changes between `fail`,
    # `crash` and `timeout`. A tensor that used over half of its budget, and now uses under twice, does not count.
    "fails_differently",
    "dtype_changed",  # An output or a gradient has another dtype, unless that corrects a failure.
    "error_grew",  # A tensor's error has grown, even if it still passes.
    # A cell has vanished or no longer runs. Or it now skips a check, profile, size or option, refuses an input that it
    # took, searches under half as many inputs, or can no longer be timed at a size.
    "coverage_lost",
    "slower",  # Both files come from `bench`, and a kernel has slowed down.
    "not_repeatable",  # A second call gave the same bits, and no longer does.
    "not_batch_invariant",  # A row's result was the same whatever else was in the batch, and no longer is.
    "only_stock",  # It did work of its own, and now only calls the stock op, as a silent fallback does.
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
