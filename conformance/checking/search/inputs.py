"""From some levels to a whole input, and what that costs. Work is counted in the elements that the reference makes."""

import itertools
import math

from conformance.checking.search.demands import Demands
from conformance.checking.search.pairs import Point
from conformance.deriving.profiles import MOST_WORK
from conformance.deriving.work import WorkModel, work_at
from conformance.oracle.place import Place
from conformance.spec.op import Op, SearchedProfile
from conformance.spec.space import Space, size_level

EACH_INPUT = 100_000  # the work of one, however small
ONE_LONG_LOOP = 60_000_000  # most of it is the cost of calls, which takes no memory


class Inputs:
    def __init__(self, op: Op, space: Space, place: Place) -> None:
        self._op, self._base, self._place = op, space.base, place
        self.usual = {name: space.base.get(name, length) for name, length in op.sizes.items()}
        self.demands = Demands(self.usual, space.room)
        self.model: WorkModel = space.work or self._model_of_every_size(space)

    def _model_of_every_size(self, space: Space) -> WorkModel:
        """One may count only under an option, as a length does once there are three dimensions."""
        options = (level.settings for each in space.factors if each.kind == "option" for level in each.levels)
        models = (WorkModel.of(self._op, {**self._base, **each}, self.usual, self._place) for each in ({}, *options))
        first = next(models)
        return next((each for each in itertools.chain([first], models) if each.counts_every_size()), first)

    def weigh_tied_sizes(self) -> None:
        """Sizes that only change together look far dearer than they are, when each is watched alone."""
        if followers := self.demands.followers:
            leaders = {size: length for size, length in self.usual.items() if size not in followers}
            self.model = WorkModel.of(self._op, self._base, leaders, self._place, self.demands.with_ties)

    def profile(self, point: Point) -> SearchedProfile:
        return SearchedProfile(self._base, list(self.with_followers(point).values()))

    def with_followers(self, point: Point) -> Point:
        levels = (size_level(size, length, self.usual[size]) for size, length in self._sizes_at(point).items())
        return {**point, **{each.factor: each for each in levels if each != point.get(each.factor)}}

    def work(self, point: Point) -> float:
        return EACH_INPUT + self.model.total(self._sizes_at(point)) * math.prod(each.cost for each in point.values())

    def is_affordable(self, point: Point) -> bool:
        elements = self.model.elements(self._sizes_at(point)) * math.prod(each.cost for each in point.values())
        return elements <= MOST_WORK and self.work(point) <= ONE_LONG_LOOP

    def reference_takes(self, point: Point) -> bool:
        return isinstance(work_at(self._op, self.profile(point).settings, self._place), int)

    def _sizes_at(self, point: Point) -> dict[str, int]:
        return self.demands.met({size: point[size].settings[size] for size in self.usual if size in point})
