"""How many times the floor an error may be, over a whole tensor and in its worst row."""

from dataclasses import dataclass

WHOLE_LIMIT = 4.0
PART_LIMIT = 8.0
DEFAULT_BUDGET = 0.05  # an audit's: the relative error of a whole model


def budget_used(whole: float, part: float) -> float:
    return max(whole / WHOLE_LIMIT, part / PART_LIMIT)


@dataclass(frozen=True)
class Bound:
    """The budget in absolute terms, with which a repro script reaches the same verdict."""

    limit: float = 0.0  # the root-mean-square error allowed over `elements`
    elements: tuple[int, int] | None = None  # the worst row's span in the flat tensor, if only that row fails
    overflows_at: float | None = None  # set if some elements may be inf
