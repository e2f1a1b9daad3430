"""How many times the floor an error may be, over a whole tensor and in its worst part."""

from dataclasses import dataclass
from typing import Literal

from conformance.spec import policy

WHOLLY_WRONG = 100  # times the budget, beyond which one error says no more than another
DEFAULT_BUDGET = 0.05  # an audit's: the relative error of a whole model


def budget_used(whole: float, part: float) -> float:
    return max(whole / policy.WHOLE_LIMIT, part / policy.PART_LIMIT)


@dataclass(frozen=True)
class Bound:
    """The budget in absolute terms, with which a repro script reaches the same verdict."""

    limit: float = 0.0  # the root-mean-square error allowed over `elements`
    elements: tuple[int, int] | None = None  # the span in the flat tensor, if only a part fails
    # With the last two, `limit` is on the mean error, and on the mean error away from zero.
    part: Literal["row", "element", "shift", "outward"] = "row"
    overflows_at: float | None = None  # set if some elements may be inf
