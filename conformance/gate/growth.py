"""Telling an error that grew from one that another seed could have given. docs/method/comparing.md has the limits."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median_low

from conformance.results.failure import Failure
from conformance.results.model import CellResult, Measurement
from conformance.results.record import times

_NEGLIGIBLE = 0.25  # floors; added to both errors, so that one near zero cannot multiply
_FEW_ELEMENTS = 32  # the error of a smaller tensor is mostly luck
_FEWEST_PROFILES = 4


@dataclass(frozen=True)
class Pair:
    check: str
    old: Measurement
    new: Measurement

    @property
    def small(self) -> bool:
        return (self.new.elements or _FEW_ELEMENTS) < _FEW_ELEMENTS

    @property
    def growth(self) -> float:
        if (old := self.old.not_finite) and (new := self.new.not_finite):
            return max(_growth(old.rest, new.rest, _NEGLIGIBLE), _growth(old.elements, new.elements, 1))
        return _growth(self.old.whole, self.new.whole, _NEGLIGIBLE)

    @property
    def grew_alone(self) -> bool:
        if self.small:
            return self.growth > 8 and self.new.budget_used > 1
        return self.growth > 3 or _growth(self.old.part, self.new.part, 2 * _NEGLIGIBLE) > 5

    def describe(self) -> str:
        in_one_row = self.growth <= 1.5
        figures = " → ".join(_figure(each, in_one_row) for each in (self.old, self.new))
        place = f'{self.check} {self.new.tensor} on "{self.new.profile}"'
        return f"{place}: {figures}" + (" in its worst row" if in_one_row else "")


def grown_errors(old: CellResult, new: CellResult) -> list[str]:
    """One sentence for each tensor that is much worse on one profile, or clearly worse on most."""
    by_tensor = defaultdict(list)
    for pair in _pairs(old, new):
        by_tensor[pair.check, pair.new.tensor].append(pair)
    grown = []
    for pairs in by_tensor.values():
        culprits = [pair for pair in pairs if pair.grew_alone]
        for small, limit in ((False, 1.6), (True, 2.5)):
            alike = [pair for pair in pairs if pair.small == small]
            if len(alike) >= _FEWEST_PROFILES and median_low(pair.growth for pair in alike) > limit:
                culprits += alike
        if culprits:
            grown.append(max(culprits, key=lambda pair: pair.growth))
    return [pair.describe() for pair in sorted(grown, key=lambda pair: -pair.growth)]


def only_noise(old: CellResult, new: CellResult, check: str, failure: Failure) -> bool:
    """Whether `failure` is of a tensor that was near its limit, and is now just over it."""
    return any(
        (pair.check, pair.new.profile, pair.new.tensor) == (check, failure.profile, failure.tensor)
        and pair.old.budget_used > 0.5
        and pair.new.budget_used < 2
        for pair in _pairs(old, new)
    )


def _pairs(old: CellResult, new: CellResult) -> Iterator[Pair]:
    same_sizes = {
        name for name, each in new.profiles.items() if name in old.profiles and old.profiles[name].sizes == each.sizes
    }
    for check in (check for check in new.checks if check in old.checks):
        before = {(each.profile, each.tensor): each for each in old.checks[check].measurements}
        for each in new.checks[check].measurements:
            if (each.profile, each.tensor) in before and each.profile in same_sizes:
                yield Pair(check, before[each.profile, each.tensor], each)


def _figure(error: Measurement, in_one_row: bool) -> str:
    if error.not_finite:
        return f"{error.not_finite.elements:,} not finite and the rest {times(error.not_finite.rest)} the floor"
    value = error.part if in_one_row else error.whole
    return "not finite" if value is None else f"{times(value)} the floor"


def _growth(old: float | None, new: float | None, negligible: float) -> float:
    if old is None:
        return 1.0
    return math.inf if new is None else (new + negligible) / (old + negligible)
