"""Learning from the inputs that are refused, so that the later ones are taken."""

import math
from collections.abc import Mapping

from conformance.checking.search.pairs import Point
from conformance.checking.search.tries import Tries
from conformance.results.failure import Skip
from conformance.spec.space import Level, size_level, spelled

MOST_REFUSALS = 120  # at an effort of 1; after so many, no more limits of the kernel are looked for
_MULTIPLES = (2, 4, 8, 16, 32, 64, 128)


class Adapter:
    def __init__(self, tries: Tries) -> None:
        self._tries, self._inputs, self._pairs = tries, tries.inputs, tries.pairs
        self._usual, self._taken = tries.inputs.usual, tries.coverage.lengths
        self._refused_lengths: set[Level] = set()

    def learn_demands(self) -> None:
        demands, usual = self._inputs.demands, self._usual

        def refusal(lengths: Mapping[str, int]) -> Skip | None:
            point = {size: size_level(size, it, usual[size]) for size, it in lengths.items() if it != usual[size]}
            if not self._inputs.is_affordable(point):
                return Skip(kind="profile", name=spelled(point.values()), reason="it is over the memory budget")
            return None if (report := self._tries.attempt(point)).result else report.skips[0]

        free = [each for each in self._tries.combined if each.name in self._tries.free_sizes]
        demands.learn({it.name: [each.settings[it.name] for each in it.levels] for it in free}, refusal)
        self._inputs.weigh_tied_sizes()
        self._pairs.short |= {size: range(it, usual[size]) for size, it in demands.shortest.items()}
        for level in (level for each in free for level in each.levels):
            if level.factor in demands.followers:
                self._pairs.replace(level, None)
            elif skip := demands.refusal_of(level.factor, level.settings[level.factor]):
                self._leave_out(level, skip)

    def learn_from(self, refused: Point) -> None:
        """The levels that have never run are tried alone, until one is refused. Then the rest of the input runs."""
        tries, new = self._tries, [each for each in refused.values() if not self._pairs.uses[each]]
        lengths = sorted((each for each in new if each.factor in self._usual), key=lambda it: it.settings[it.factor])
        if tries.refusals < MOST_REFUSALS * tries.effort:
            options = [each for each in new if any(key.endswith(".option") for key in each.settings)]
            for each in dict.fromkeys([*(each for each in new if each.is_a_guess), *lengths, *options] or new):
                if not self.try_alone(each):
                    break
        else:
            for each in lengths:
                self._pairs.replace(each, None)
        rest = {name: each for name, each in refused.items() if self._pairs.uses[each] or name not in self._usual}
        rest = {name: each for name, each in rest.items() if each.name not in tries.coverage.left_out.get(name, ())}
        for point in (rest, self._pairs.half_of(rest)):
            if 1 < len(point) < len(refused) and tries.fits(point) and tries.attempt(point).result:
                return

    def try_alone(self, level: Level) -> bool:
        point = self._pairs.alone(level)
        for shorter in (each for each in point.values() if each != level and not self._pairs.uses[each]):
            if self._inputs.work({shorter.factor: shorter}) <= self._pairs.most and not self.try_alone(shorter):
                return self.try_alone(level)
        if (report := self._tries.attempt(point)).result:
            return True
        self._leave_out(level, skip := report.skips[0])
        if level.factor in self._tries.free_sizes and (skip.refusal or not self._inputs.reference_takes(point)):
            self._round_up(level, point)
        return False

    def _leave_out(self, level: Level, skip: Skip) -> None:
        self._tries.coverage.leave_out(level, skip)
        self._pairs.replace(level, None)

    def _round_up(self, refused: Level, point: Point) -> None:
        """To a multiple that is taken. If all that ever ran are such multiples, the other lengths follow."""
        size = refused.factor
        length, usual = refused.settings[size], self._tries.task.op.sizes[size]

        def rounded(level: Level, multiple: int) -> Level:
            """To a power of two, without a multiple."""
            own = level.settings[size]
            new = math.ceil(own / multiple) * multiple if multiple else 2 ** (own - 1).bit_length()
            return size_level(size, new, usual, level.group)

        self._refused_lengths.add(refused)
        divisors = [each for each in (*_MULTIPLES, usual) if usual % each == 0]
        for multiple in divisors + [0] * (usual.bit_count() == 1):
            if (level := rounded(refused, multiple)) in self._refused_lengths:
                continue
            longer = {**point, size: level}
            if self._pairs.uses[level] or (self._inputs.is_affordable(longer) and self._tries.attempt(longer).result):
                self._pairs.add(level)
                is_needed = all(
                    each % multiple == 0 if multiple else each.bit_count() == 1 for each in self._taken[size]
                )
                for each in self._pairs.levels(size) if is_needed and length > min(usual, multiple or usual) else ():
                    self._pairs.replace(each, rounded(each, multiple))
                return
            self._refused_lengths.add(level)
        for each in self._pairs.levels(size) if length > max(self._taken[size]) else ():
            if each.settings[size] > length:
                self._pairs.replace(each, None)
