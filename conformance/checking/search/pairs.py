"""Choosing inputs so that every two levels meet in one.

A covering array is built greedily, row by row, since which rows are possible is only learnt by running them.
"""

import itertools
import math
import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from conformance.spec.space import UNDAMPED, VARIED, Factor, Kind, Level

Point = Mapping[str, Level]  # by factor. The others are as in the first input.
Group = tuple[str, str]
# How often an input changes a factor that it need not. One change can hide what another would show.
_CHANCES: Mapping[Kind, float] = {
    "size": 0.8,
    "option": 0.7,
    "values": 0.7,
    "integers": 0.8,
    "gradient": 0.3,
    "upstream": 0.5,
    "layout": 0.6,
    "mode": 0.3,
    "memory": 0.95,
}
# Reported faults mostly need a size, an option or a pattern of integers, and seldom two layouts.
_WEIGHTS: Mapping[Kind, float] = {"size": 2, "option": 2, "integers": 2, "layout": 0.4}
_MOST_CHANGED_VALUES = 2  # tensors in one input; with more, its results seldom fit their dtype
_ROOM = 1.5  # times the least work
_UNUSED = 4  # what a group that has never run is worth, in pairs


def group_of(level: Level) -> Group:
    return level.factor, level.group or level.name


class Pairs:
    def __init__(
        self,
        factors: Sequence[Factor],
        work: Callable[[Point], float],
        most: float,
        generator: random.Random,
        short: Mapping[str, range] = {},
    ) -> None:
        """`work` includes the fixed cost of an input. A size may shrink to its `short` lengths, to make room."""
        self.short = dict(short)
        self._kinds, self._work, self._generator = {each.name: each.kind for each in factors}, work, generator
        self._groups: dict[str, dict[Group, list[Level]]] = {each.name: {} for each in factors}
        for level in (level for each in factors for level in each.levels):
            self._groups[level.factor].setdefault(group_of(level), []).append(level)
        self._met: dict[Group, set[Group]] = {each: set() for groups in self._groups.values() for each in groups}
        self.uses = Counter[Level]()
        every = [pair for pair in itertools.combinations(self._met, 2) if pair[0][0] != pair[1][0]]
        every.sort(key=lambda pair: -self._weight(pair[0]) * self._weight(pair[1]) * generator.random())
        self._every, self._pending = every, iter(every)
        self._too_dear: set[tuple[Group, Group]] = set()
        self.allow(most)

    def _weight(self, group: Group) -> float:
        return _WEIGHTS.get(self._kinds[group[0]], 1)

    def allow(self, most: float, *, is_short: bool = False) -> None:
        """More, if even the smallest input needs that. The pairs that do not fit a short allowance count as missed."""
        self.most, self._is_short = max(most, _ROOM * self._least_work({})), is_short

    def levels(self, factor: str) -> list[Level]:
        return [level for members in self._groups.get(factor, {}).values() for level in members]

    def note(self, point: Point) -> None:
        self.uses.update(point.values())
        groups = [group_of(each) for each in point.values()]
        for group in groups:
            self._met.setdefault(group, set()).update(groups)

    def replace(self, level: Level, by: Level | None) -> None:
        members = self._groups.get(level.factor, {}).get(group_of(level), [])
        members[:] = dict.fromkeys(filter(None, (by if each == level else each for each in members)))

    def add(self, level: Level) -> None:
        if level not in (members := self._groups[level.factor][group_of(level)]):
            members.append(level)

    def half_of(self, point: Point) -> Point:
        return {name: level for name, level in point.items() if self._generator.random() < 0.5}

    def coverage(self) -> tuple[int, int]:
        """How many pairs have met, and how many could."""
        possible = [p for p in self._every if p not in self._too_dear and all(self._groups[g[0]][g] for g in p)]
        return sum(other in self._met[one] for one, other in possible), len(possible)

    def propose(self) -> Point | None:
        """None once each pair has met, or has been proposed in vain."""
        for pair in self._pending:
            if pair[1] not in self._met[pair[0]]:
                if point := self._start(pair):
                    return self._completed(point)
                self._too_dear |= set() if self._is_short else {pair}
        unused = (self._start([group]) for group, met in self._met.items() if not met)
        return next((self._completed(each) for each in unused if each), None)

    def near(self, point: Point) -> Point:
        """With half of its levels, and others at random."""
        kept = self.half_of(point)
        return self._completed(kept if self._least_work(kept) <= self.most else {})

    def each_once(self) -> Iterator[Point]:
        """Inputs that change no size, and between them have a level of every other group.

        A decay's come first, since it says how far one block reaches into the next, and then the ordinary ones.
        """
        left = [group for name, kind in self._kinds.items() if kind != "size" for group in self._groups[name]]
        self._generator.shuffle(left)
        left.sort(key=lambda group: all(each.severity != "everyday" for each in self._members(group)))
        left.sort(key=lambda group: not self._members((group[0], UNDAMPED)))
        while left := [group for group in left if self._members(group)]:
            point: dict[str, Level] = {}
            for group in left:
                if group[0] not in point and not self._is_full(point, group[0]):
                    point[group[0]] = self._members(group)[0]
            left = [group for group in left if group not in map(group_of, point.values())]
            yield point

    def alone(self, level: Level) -> Point:
        """With no other change than the shorter sizes that it needs to fit."""
        point = {level.factor: level}
        for name, shortest in self._shortest(point).items():
            if self._work(point) > self.most:
                point[name] = shortest
        return point

    def _start(self, groups: Iterable[Group]) -> Point | None:
        for levels in itertools.product(*map(self._members, groups)):
            if self._least_work(point := {each.factor: each for each in levels}) <= self.most:
                return point
        return None

    def _members(self, group: Group) -> list[Level]:
        """The least used come first."""
        members = self._groups[group[0]].get(group, [])
        return sorted(members, key=lambda each: self.uses[each] + self._generator.random())

    def _shortest(self, point: Point) -> dict[str, Level]:
        """For each size that is still open, its shortest level."""
        found = {}
        for name in (name for name in self.short if name not in point):
            if shorter := [each for each in self.levels(name) if each.settings[name] in self.short[name]]:
                found[name] = min(shorter, key=lambda each: each.settings[name])
        return found

    def _least_work(self, point: Point) -> float:
        return min(self._work(point), self._work({**self._shortest(point), **point}))

    def _completed(self, start: Point) -> Point:
        point, names = dict(start), [name for name in self._kinds if name not in start]
        self._generator.shuffle(names)
        names.sort(key=lambda name: (self._kinds[name] != "size", self._kinds[name] == "layout"))
        rest = self._shortest(point) if self._work(point) > self.most / 4 else {}
        for name in names:
            kind = self._kinds[name]
            rest.pop(name, None)
            work = self._work({**rest, **point}) if kind in ("size", "option") else 0
            if work > self.most or (not self._is_full(point, name) and self._generator.random() < _CHANCES[kind]):
                point |= self._best(name, point, rest)
            elif self._generator.random() < _CHANCES[kind]:  # a state of zeros would hide what the rest may show
                point.update((name, each) for each in self._members((name, VARIED)))
        return point

    def _is_full(self, point: Point, factor: str) -> bool:
        changed = sum(self._kinds[name] == "values" and each.name != VARIED for name, each in point.items())
        return self._kinds[factor] == "values" and changed >= _MOST_CHANGED_VALUES

    def _best(self, factor: str, point: Point, rest: Point) -> Point:
        """The level that makes the most new pairs for its cost."""
        groups, scored = {group_of(each) for each in point.values()}, []
        for group, members in self._groups[factor].items():
            if members:
                level = min(members, key=lambda each: self.uses[each] + self._generator.random())
                gain = math.fsum(map(self._weight, groups - self._met[group])) + _UNUSED * (not self._met[group])
                gain += self._generator.random()
                is_dear = self._kinds[factor] == "size" or level.cost > 1
                work = self._work({**rest, **point, factor: level}) if is_dear else 0
                scored.append(
                    (work <= self.most, gain / (1 + 4 * work / self.most) if work <= self.most else -work, level)
                )
        return {factor: max(scored, key=lambda each: each[:2])[2]} if scored else {}
