"""Which inputs a search tries, and in what order, until one fails or the effort is spent."""

import itertools
import math
from collections.abc import Iterator, Sequence

from conformance.checking.search.adapting import MOST_REFUSALS, Adapter
from conformance.checking.search.branches import Branches
from conformance.checking.search.inputs import EACH_INPUT, ONE_LONG_LOOP
from conformance.checking.search.pairs import Point
from conformance.checking.search.shrinking import explained, plainly, point_named
from conformance.checking.search.space import lengths_allowed
from conformance.checking.search.tries import ALL_INPUTS, FEWEST_INPUTS, FailedError, Tries
from conformance.checking.verdict import ProfileReport
from conformance.deriving.profiles import MOST_WORK
from conformance.results.failure import Skip
from conformance.spec.size_rule import LENGTHS
from conformance.spec.space import VOCABULARY, Factor, Level, is_searched, size_level, spelled

_ONE_LONG_INPUT = 5_000_000  # its work, at an effort of 1
_CHEAP = 4  # past the budget, an input gets this part of its usual work
_SHORT, _BLOCK, _PAST_A_BLOCK, _PAST_TWO_BLOCKS = 8, 128, 129, 512
_LONG_ROW = LENGTHS["long"][0]
_LONG_LENGTHS = (66001, 8195, 4099, 2049, 1031, 513)
_DEAR_INPUTS = 16
_OPTIONS_ALONE = 2  # levels of each
_EFFORT_TO_LEARN = 0.2  # below it, the trials of sizes would outnumber the other inputs


class Search:
    def __init__(self, tries: Tries) -> None:
        self._tries, self._adapter, self._effort = tries, Adapter(tries), tries.effort
        self._task, self._space, self._inputs, self._pairs = tries.task, tries.space, tries.inputs, tries.pairs
        self._sizes, self._taken = tries.inputs.usual, tries.coverage.lengths

    def explore(self, branches: Branches) -> Iterator[ProfileReport]:
        """The failing input, if there is one, and then what was tried."""
        try:
            for name in filter(is_searched, self._task.config.suspects):
                self._tries.attempt(point_named(name, self._task.op, self._space))
            if self._may_have_demands():
                self._adapter.learn_demands()
            self._try_alone_what_must_be()
            self._try_pairs()
            self._try_dear_sizes()
            for factor in (each for each in self._space.factors if each.kind == "invented"):
                self._try_a_tensor_for(factor)
            self._try_to_take(branches)
        except FailedError as error:
            yield explained(error.point, self._tries)
        yield self._tries.coverage.report(self._pairs, branches, has_failed=bool(self._tries.failures))

    def _may_have_demands(self) -> bool:
        """An op file declares what its reference takes."""
        is_short = self._task.op.plain is not None and any(max(it) <= _PAST_TWO_BLOCKS for it in self._taken.values())
        return (is_short or bool(self._tries.refused_profiles)) and self._effort >= _EFFORT_TO_LEARN

    def _try_alone_what_must_be(self) -> None:
        for factor in self._space.factors:
            for level in factor.levels if factor.is_asked_for or factor.kind in ("gradient", "dtype") else ():
                self._adapter.try_alone(level)
            if factor.kind == "size" and not factor.is_asked_for:
                self._try_a_long_length(factor.name)
                self._try_doubled(factor.name)
            for level in factor.levels if factor.kind == "profile" and self._effort >= _EFFORT_TO_LEARN else ():
                if level.name in self._tries.refused_profiles:
                    self._try_at_other_sizes(level)
        self._tries.spent = self._tries.runs = self._tries.refusals = 0
        self._try_long_rows()
        self._try_decoding()
        # Beside other changes an option mostly meets short sizes, at which its path may not be taken.
        options = (each for each in self._space.factors if each.kind == "option" and not each.is_asked_for)
        for level in (level for each in options for level in each.levels[: math.ceil(_OPTIONS_ALONE * self._effort)]):
            if self._tries.fits({level.factor: level}) and not self._tries.has_spent(1 / 2):
                self._adapter.try_alone(level)

    def _try_a_long_length(self, size: str) -> None:
        """Where no profile reached one, since it was too dear or since the kernel refused the other sizes."""
        is_short = max(self._taken[size]) <= _PAST_TWO_BLOCKS
        for length in _LONG_LENGTHS if is_short or self._tries.refused_profiles else ():
            longer = (each for each in self._pairs.levels(size) if length <= each.settings[size] < 1.5 * length)
            level = min(longer, key=lambda each: each.settings[size], default=None)
            if level is None or 2 * max(self._taken[size]) > length + is_short * _PAST_TWO_BLOCKS:
                continue
            point, most = self._pairs.alone(level), ONE_LONG_LOOP if is_short and length < 2048 else _ONE_LONG_INPUT
            if self._pairs.most < self._inputs.work(point) <= most * self._effort and self._inputs.is_affordable(point):
                self._adapter.try_alone(level)

    def _try_doubled(self, size: str) -> None:
        """With the other sizes as they are, where the kernel has refused the profiles that shrink them."""
        if self._tries.refused_profiles & {f"usual_{size}", f"odd_{size}"}:
            longer = (each for each in self._pairs.levels(size) if each.settings[size] > 2 * self._sizes[size])
            points = ({size: each} for each in sorted(longer, key=lambda each: each.settings[size]))
            self._tries.attempt_the_first_within(points, MOST_WORK)

    def _try_long_rows(self) -> None:
        """More than one for each processor, so that a loop over rows meets that over blocks. Then the widest blocks."""
        rows, *others = self._tries.free_sizes or [""]
        many = sorted(self._pairs.levels(rows), key=lambda each: -each.settings[rows])
        for size in others:
            long = [each for each in self._pairs.levels(size) if _LONG_ROW <= each.settings[size] < 1.1 * _LONG_ROW]
            points = (
                {size: it, rows: each} for it in long[:1] for each in many if each.settings[rows] > self._sizes[rows]
            )
            self._tries.attempt_the_first_within(points, MOST_WORK / len(others))
            for level in (each for each in self._pairs.levels(size) if each.group == VOCABULARY):
                self._tries.attempt_the_first_within([self._pairs.alone(level)], _ONE_LONG_INPUT / len(others))

    def _try_decoding(self) -> None:
        """Most caches are for inference, and one token has a path of its own. Its axes of length 1 have any stride."""
        ones = [it for size in self._sizes for it in self._pairs.levels(size) if it.settings[size] == 1]
        one_token = tuple(each for each in ones if each.factor in self._space.rows)
        layouts = next((each.levels for each in self._tries.combined if each.kind == "layout"), ())
        margins = self._pairs.levels("memory.margins")
        strided = (
            (*sizes, layout, *margins)
            for sizes in (one_token, *zip(one_token))
            for layout in layouts
            if sizes and layout.name in ("padded", "transposed")
        )
        for levels in filter(None, dict.fromkeys([(*self._tries.inference,), one_token, *strided])):
            self._tries.attempt_the_first_within([{each.factor: each for each in levels}], _ONE_LONG_INPUT)

    def _try_at_other_sizes(self, like: Level) -> None:
        """A refused profile's values, with an aligned length near the one that it stretches."""
        own = next(each.settings for each in self._task.op.profiles if each.name == like.name)
        stretched = [size for size, usual in self._sizes.items() if own.get(size, usual) > usual]
        points = [] if stretched else [self._pairs.alone(like)]
        for size in sorted(stretched, key=own.__getitem__)[-1:]:
            levels = sorted(self._pairs.levels(size), key=lambda it: -it.settings[size])
            aligned = (it for it in levels if _PAST_TWO_BLOCKS <= it.settings[size] <= 1.01 * own[size])
            points = [{**self._pairs.alone(it), like.factor: like} for it in aligned if it.settings[size] % _BLOCK == 0]
        self._tries.attempt_the_first_within(points, _ONE_LONG_INPUT / 2)

    def _try_pairs(self) -> None:
        tries = self._tries
        for _ in range(math.ceil(ALL_INPUTS * self._effort / EACH_INPUT) if tries.combined else 0):
            is_spent, has_enough = tries.has_spent(), tries.runs >= FEWEST_INPUTS * self._effort
            if (is_spent and has_enough) or tries.refusals > 2 * MOST_REFUSALS * self._effort:
                return
            self._pairs.allow(tries.usual_work / (_CHEAP if is_spent else 1), is_short=is_spent)
            point = self._pairs.propose() or self._pairs.near(tries.closest[1])
            if tries.fits(point) and not tries.attempt(point).result:
                self._adapter.learn_from(point)

    def _try_dear_sizes(self) -> None:
        """The pairs keep to sizes that are cheap, and so may all lie in a kernel's first block.

        Dear may be the first input's own, and the steps of a reference that loops.
        """
        loops = self._inputs.model.looped_over()
        levels = (
            level for each in self._tries.combined if each.name in loops for level in self._pairs.levels(each.name)
        )
        steps = [{each.factor: each} for each in levels if each.settings[each.factor] == _PAST_A_BLOCK]
        dear = [
            each
            for each in ({}, *steps)
            if self._inputs.work(each) > self._tries.usual_work and self._inputs.is_affordable(each)
        ]
        self._try_other_values_at(dear)

    def _try_other_values_at(self, dear: Sequence[Point]) -> None:
        count = math.ceil(_DEAR_INPUTS * self._effort)
        for turn, point in enumerate(itertools.islice(self._pairs.each_once(), count) if dear else ()):
            # An option may set a block that only the longest of them fills.
            has_options = self._inputs.profile(point).has_other_options
            sizes = max(dear, key=self._inputs.work) if has_options else dear[turn % len(dear)]
            if not self._inputs.is_affordable({**sizes, **point}):
                point = {name: level for name, level in point.items() if level.cost <= 1}
            # The kernel may refuse a way of calling it, a level that has not run yet, or a ragged length.
            known = {name: level for name, level in plainly(point).items() if self._pairs.uses[level]}
            tries = {**sizes, **point}, {**sizes, **plainly(point)}, {**sizes, **known}, {**dear[0], **known}
            for each in {spelled(each.values()): each for each in tries}.values():
                if self._tries.attempt(each).result:
                    break

    def _try_a_tensor_for(self, factor: Factor) -> None:
        """A kernel may misread any but the one that is meant, so it fails only if it is right on none."""
        self._tries.spent, wrong, skips = 0, list[Point](), list[Skip]()
        some = itertools.islice(self._pairs.each_once(), math.ceil(_DEAR_INPUTS * self._effort / 2))
        others = [{name: it for name, it in plainly(each).items() if not it.is_a_guess} for each in some]
        for _, (plain, *learned) in itertools.groupby(factor.levels, key=lambda each: each.group):
            if not wrong and self._tries.has_spent():
                break
            report = self._tries.run(point := {factor.name: plain})
            further = [*({**point, **each} for each in others), *({factor.name: each} for each in learned)]
            if report.checks_failed:
                wrong.append(point)
            elif not report.result:
                skips += report.skips
            elif failing := self._first_to_fail(further):
                wrong.insert(0, failing)  # it says more than a shape that was misread
            else:
                self._tries.failures.clear()
                self._tries.coverage.note(report)
                return
        if wrong:
            self._tries.attempt(wrong[0])
        else:
            self._tries.coverage.leave_out(factor.levels[0], skips[0])

    def _first_to_fail(self, points: Sequence[Point]) -> Point | None:
        try:
            for each in points:
                self._tries.attempt(each)
        except FailedError as error:
            return error.point
        return None

    def _try_to_take(self, branches: Branches) -> None:
        """A kernel may keep a path for a length that no class has, such as the width of one model."""
        self._tries.spent, most = 0, ALL_INPUTS * self._effort / 2
        for branch, numbers in branches.untaken().items():
            for point in filter(self._inputs.is_affordable, self._points_at(numbers)):
                if branch not in branches.untaken():
                    break
                if (work := self._inputs.work(point)) <= most - self._tries.spent and self._tries.attempt(point).result:
                    self._try_other_values_at([point] * (branch not in branches.untaken() and work <= _ONE_LONG_INPUT))

    def _points_at(self, numbers: Sequence[int]) -> Iterator[Point]:
        """Each size at those lengths and just past them, and then every two sizes."""
        lengths = sorted({each + more for each in numbers if each not in self._sizes.values() for more in (0, 1)})
        levels = []
        for size in self._tries.free_sizes:
            own = [each.settings[size] for each in self._pairs.levels(size)] or [0]
            allowed = lengths_allowed(size, self._task.op, self._task.config.limits) or lengths
            fitting = (each for each in lengths if max(min(own), _SHORT) <= each <= max(own) and each in allowed)
            levels += [size_level(size, each, self._sizes[size]) for each in fitting]
        yield from map(self._pairs.alone, levels)
        for one, other in itertools.combinations(levels, 2):
            yield from [{**self._pairs.alone(one), other.factor: other}] * (one.factor != other.factor)
