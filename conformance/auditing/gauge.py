"""Replays of one call, measured against its exact replay in multiples of the floor."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch

from conformance.auditing.replay import Manner, Name, Results
from conformance.oracle.totals import one_rounding, squares
from conformance.results.audit import LIMIT
from conformance.spec.formats import NumberFormat

SUSPECT = LIMIT / 2
MOST_DRAWS = 16
# Draws are dear, so there are so many only for an error that is still over this share of its limit.
_DRAWS_ABOVE = ((0.25, 1), (0.5, 4), (1.0, MOST_DRAWS))
_MOST = 1e30  # times the floor
Sums = dict[Name, tuple[float, float]]  # of the squares of each tensor's error and of its true value


@dataclass(frozen=True)
class Reading:
    gauge: "Gauge"
    manner: Manner
    sums: Sums
    stored: dict[Name, float]  # what one rounding of each tensor costs
    drawn: dict[Name, float] = field(default_factory=dict)  # what rounding the operands costs it

    @cached_property
    def ratios(self) -> dict[Name, float]:
        # Until a draw says more, rounding the operands is taken to cost as much as rounding the result.
        floors = {name: each + max(each, self.drawn.get(name, 0)) for name, each in self.stored.items()}
        return {name: min(_MOST, math.sqrt(error / (floors[name] or 1e-300))) for name, (error, _) in self.sums.items()}

    @property
    def worst(self) -> Name:
        return max(self.ratios, key=self.ratios.__getitem__)

    @property
    def times_floor(self) -> float:
        return self.ratios[self.worst]

    @property
    def at_most(self) -> float:
        """Times the floor, without what the draws add to that."""
        return replace(self, drawn={}).times_floor


class Gauge:
    """Its readings share their draws."""

    def __init__(
        self,
        attempt: Callable[[Manner], Results | None],
        expected: Results,
        draw: Manner,
        formats: Sequence[NumberFormat],
        most_draws: int,
    ) -> None:
        self.expected, self.draw, self._attempt, self._formats, self._most_draws = (
            expected,
            draw,
            attempt,
            formats,
            most_draws,
        )
        self._missed, self._draws, self._tries = dict.fromkeys(expected, 0.0), 0, 0

    def read(self, manner: Manner, limit: float = LIMIT) -> Reading | None:
        """None if the call cannot be replayed so."""
        got = self._attempt(manner)
        return self.with_draws(self.before_draws(got, manner), limit) if got else None

    def before_draws(self, got: Results, manner: Manner) -> Reading:
        sums = self._sums(got)
        stored = {
            name: sum(one_rounding(self.expected[name], norm, each) for each in self._formats)
            for name, (_, norm) in sums.items()
        }
        return Reading(self, manner, sums, stored)

    def with_draws(self, reading: Reading, limit: float = LIMIT) -> Reading:
        for share, count in _DRAWS_ABOVE:
            if share * limit < self._so_far(reading).times_floor < _MOST:
                self.draw_up_to(min(count, self._most_draws))
        return self._so_far(reading)

    def draw_up_to(self, count: int) -> None:
        while self._tries < count:
            self._tries += 1
            if drawn := self._attempt(self.draw):
                self._draws += 1
                for name, (miss, _) in self._sums(drawn).items():
                    self._missed[name] += miss if miss < math.inf else 0

    def _so_far(self, reading: Reading) -> Reading:
        return replace(reading, drawn={name: miss / max(self._draws, 1) for name, miss in self._missed.items()})

    def _sums(self, got: Results) -> Sums:
        # None is autograd's way to say zero.
        return {
            name: squares(got[name] if name in got else torch.zeros_like(it), it) for name, it in self.expected.items()
        }
