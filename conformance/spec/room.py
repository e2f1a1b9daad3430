"""Sizes that must follow each other, as a cache's pages must be enough for the tables that point into it."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

_SLACK = 1e-9


@dataclass(frozen=True)
class Bound:
    """The sizes that `need` room may outgrow those that `give` it by a factor of `spare`, against the example."""

    need: Sequence[str]
    give: Sequence[str]
    spare: float


@dataclass(frozen=True)
class Room:
    example: Mapping[str, int] = field(default_factory=dict)
    bounds: Sequence[Bound] = ()

    def followers(self, sizes: Mapping[str, int], chosen: Collection[str]) -> dict[str, int]:
        """The sizes that must change for those to fit. A chosen one changes only to make room for another."""
        if not self.bounds or sizes.items() <= self.example.items():
            return {}
        now, moved = {**self.example, **sizes}, dict[str, int]()
        for bound in [*self.bounds] * 2:  # one that is moved may be part of an earlier bound
            excess = self._growth(bound.need, now) / self._growth(bound.give, now) / bound.spare - _SLACK
            if excess <= 1:
                continue
            giving, needing = ([n for n in it if n not in chosen and n not in moved] for it in (bound.give, bound.need))
            shorter = [name for name in needing if now[name] >= excess]
            if shorter and not giving:
                moved[shorter[0]] = math.floor(now[shorter[0]] / excess)
            elif giving or (bound.give and len(needing) < len(bound.need)):
                name = (giving or bound.give)[0]
                moved[name] = math.ceil(now[name] * excess)
            now |= moved
        return moved

    def _growth(self, names: Sequence[str], sizes: Mapping[str, int]) -> float:
        return math.prod(sizes[name] / self.example[name] for name in names)
