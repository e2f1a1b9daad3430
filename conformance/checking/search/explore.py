"""Running one input after another until one fails or the effort is spent."""

import itertools
import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from conformance.checking.search.branches import Branches
from conformance.checking.search.coverage import Coverage
from conformance.checking.search.inputs import EACH_INPUT, ONE_LONG_LOOP, Inputs
from conformance.checking.search.pairs import Pairs, Point
from conformance.checking.search.shrinking import plainly, point_named, shrunk
from conformance.checking.search.space import lengths_allowed
from conformance.checking.task import Task
from conformance.checking.verdict import ProfileReport
from conformance.deriving.profiles import MOST_WORK
from conformance.oracle.place import Place
from conformance.oracle.problem import derive_seed
from conformance.results.failure import Skip
from conformance.spec.op import Profile, SearchedProfile
from conformance.spec.size_rule import LENGTHS
from conformance.spec.space import EARLIER, SEARCH, VOCABULARY, Factor, Level, Space, is_searched, size_level, spelled
from conformance.torch_compat import graphs_compiled

# The amounts of work are for an effort of 1.
_ALL_INPUTS = 60_000_000
_FEWEST_INPUTS, _CHEAP = 60, 4  # past the budget, they get this part of the work of one input
_WITH_BACKWARD, _WITH_A_FLOOR = 2, 3  # times the work
_MOST_GRAPHS = 12  # each takes torch.compile seconds
_ONE_INPUT, _ONE_LONG_INPUT = 1_500_000, 5_000_000
_SHORT, _BLOCK, _PAST_A_BLOCK, _PAST_TWO_BLOCKS = 8, 128, 129, 512
_LONG_ROW = LENGTHS["long"][0]
_LONG_LENGTHS = (66001, 8195, 4099, 2049, 1031, 513)
_MULTIPLES = (2, 4, 8, 16, 32, 64, 128)
_MOST_REFUSALS = 120  # after so many, no more limits of the kernel are looked for; after twice as many, it ends
_DEAR_INPUTS = 16
_OPTIONS_ALONE = 2  # levels of each
_REDRAWS = 3
_EFFORT_TO_LEARN = 0.2  # below it, the trials of sizes would outnumber the other inputs


class _FailedError(Exception):
    def __init__(self, point: Point) -> None:
        self.point = point


class Search:
    def __init__(
        self,
        task: Task,
        space: Space,
        examine: Callable[[Profile], ProfileReport],
        named: Sequence[ProfileReport],
        place: Place,
    ) -> None:
        self._task, self._space, self._examine, effort = task, space, examine, task.config.effort
        self._inputs, self._coverage = Inputs(task.op, space, place), Coverage(space, named)
        self._sizes, self._taken = self._inputs.usual, self._coverage.lengths
        self._refused_profiles = {skip.name for each in named for skip in each.skips if skip.refusal}
        learns = any(each.has_gradients for each in named)
        # Other dtypes, and the gradients of a kernel for inference, are tried once and not with everything else.
        self._combined = [
            each for each in space.factors if each.kind not in ("dtype", "profile", *["gradient"] * (not learns))
        ]
        self._free_sizes = [each.name for each in self._combined if each.kind == "size" and not each.is_asked_for]
        levels = (level for each in self._combined for level in each.levels)
        self._inference = [each for each in levels if {EARLIER, "no_grad"} & each.settings.keys()]
        self._most = EACH_INPUT + _ONE_INPUT * math.sqrt(effort)
        short = {size: range(2, length) for size, length in self._sizes.items()}  # 1 is a case of its own
        generator = random.Random(derive_seed(task.config.seed, SEARCH))
        self._pairs = Pairs(self._combined, self._inputs.work, self._most, generator, short)
        self._spent, self._runs, self._refusals = 0.0, 0, 0
        self._refused_lengths: set[Level] = set()
        self._closest: tuple[float, Point] = 0.0, {}
        self._failures: dict[str, ProfileReport] = {}

    def explore(self, branches: Branches) -> Iterator[ProfileReport]:
        """The failing input, if there is one, and then what was tried."""
        try:
            for name in filter(is_searched, self._task.config.suspects):
                self._try(point_named(name, self._task.op, self._space))
            self._learn_demands()
            self._try_alone_what_must_be()
            self._try_pairs()
            self._try_dear_sizes()
            self._try_to_take(branches)
        except _FailedError as error:
            yield self.explained(error.point)
        yield self._coverage.report(self._pairs, branches, has_failed=bool(self._failures))

    def explained(self, point: Point) -> ProfileReport:
        """The report of the plainest input like that failing one."""
        # Every input runs under no_grad, and an earlier call may spoil all later ones, so neither would seem needed.
        failed = self._failures[self._inputs.profile(point).name].checks_failed
        needed = {each.factor: each for each in self._inference if failed <= {*each.like}}
        needed = needed if self.fails({**point, **needed}) else {}
        point = shrunk(
            {**point, **needed},
            self._space.factors,
            lambda other: self._inputs.is_affordable(other) and needed.items() <= other.items(),
            self.fails,
        )
        told = dict(point)
        for size in (size for size in self._space.true_lengths if size in point):
            true_length = self._space.true_lengths[size]
            true = size_level(size, true_length(point[size].settings[size]), true_length(self._sizes[size]))
            told[size] = replace(point[size], words=true.words, severity=true.severity)
        name, needs = self._inputs.profile(point).name, SearchedProfile(self._space.base, [*told.values()]).needs
        needs = replace(needs, input=name, words=needs.words or [self._space.base_words])
        return replace(self._failures[name], when=needs)

    def fails(self, point: Point) -> bool:
        return self._inputs.profile(point).name in self._failures or self._is_confirmed(point, self._run(point))

    def _is_confirmed(self, point: Point, report: ProfileReport) -> bool:
        """Among so many inputs, one may fail by bad luck. Other values of its kind then pass."""
        if not (report.checks_failed and any(self._run(point, redraw + 1).checks_failed for redraw in range(_REDRAWS))):
            return False
        self._failures[report.profile] = report
        return True

    def _learn_demands(self) -> None:
        """An op file declares what its reference takes."""
        op, demands, usual = self._task.op, self._inputs.demands, self._sizes
        is_short = op.plain is not None and any(max(each) <= _PAST_TWO_BLOCKS for each in self._taken.values())
        if not (self._refused_profiles or is_short) or self._task.config.effort < _EFFORT_TO_LEARN:
            return

        def refusal(lengths: Mapping[str, int]) -> Skip | None:
            point = {size: size_level(size, it, usual[size]) for size, it in lengths.items() if it != usual[size]}
            if not self._inputs.is_affordable(point):
                return Skip(kind="profile", name=spelled(point.values()), reason="it is over the memory budget")
            return None if (report := self._try(point)).result else report.skips[0]

        free = [each for each in self._combined if each.name in self._free_sizes]
        demands.learn({it.name: [each.settings[it.name] for each in it.levels] for it in free}, refusal)
        self._inputs.weigh_tied_sizes()
        self._pairs.short |= {size: range(it, usual[size]) for size, it in demands.shortest.items()}
        for level in (level for each in free for level in each.levels):
            if level.factor in demands.followers:
                self._pairs.replace(level, None)
            elif skip := demands.refusal_of(level.factor, level.settings[level.factor]):
                self._leave_out(level, skip)

    def _try_alone_what_must_be(self) -> None:
        effort = self._task.config.effort
        for factor in self._space.factors:
            for level in factor.levels if factor.is_asked_for or factor.kind in ("gradient", "dtype") else ():
                self._try_alone(level)
            if factor.kind == "size" and not factor.is_asked_for:
                self._try_a_long_length(factor.name)
            for level in factor.levels if factor.kind == "profile" and effort >= _EFFORT_TO_LEARN else ():
                if level.name in self._refused_profiles:
                    self._try_at_other_sizes(level)
        self._spent = self._runs = self._refusals = 0
        self._try_long_rows()
        self._try_decoding()
        # Beside other changes an option mostly meets short sizes, at which its path may not be taken.
        options = (each for each in self._space.factors if each.kind == "option" and not each.is_asked_for)
        for level in (level for each in options for level in each.levels[: math.ceil(_OPTIONS_ALONE * effort)]):
            if self._fits({level.factor: level}) and self._spent < _ALL_INPUTS * effort / 2:
                self._try_alone(level)

    def _try_a_long_length(self, size: str) -> None:
        """Where no profile reached one, since it was too dear or since the kernel refused the other sizes."""
        is_short, effort = max(self._taken[size]) <= _PAST_TWO_BLOCKS, self._task.config.effort
        for length in _LONG_LENGTHS if is_short or self._refused_profiles else ():
            longer = (each for each in self._pairs.levels(size) if length <= each.settings[size] < 1.5 * length)
            level = min(longer, key=lambda each: each.settings[size], default=None)
            if level is None or 2 * max(self._taken[size]) > length + is_short * _PAST_TWO_BLOCKS:
                continue
            point, most = self._pairs.alone(level), ONE_LONG_LOOP if is_short and length < 2048 else _ONE_LONG_INPUT
            if self._pairs.most < self._inputs.work(point) <= most * effort and self._inputs.is_affordable(point):
                self._try_alone(level)

    def _try_long_rows(self) -> None:
        """More than one for each processor, so that a loop over rows meets that over blocks. Then the widest blocks."""
        rows, *others = self._free_sizes or [""]
        many = sorted(self._pairs.levels(rows), key=lambda each: -each.settings[rows])
        for size in others:
            long = [each for each in self._pairs.levels(size) if _LONG_ROW <= each.settings[size] < 1.1 * _LONG_ROW]
            points = (
                {size: it, rows: each} for it in long[:1] for each in many if each.settings[rows] > self._sizes[rows]
            )
            self._try_the_first_within(points, MOST_WORK / len(others))
            for level in (each for each in self._pairs.levels(size) if each.group == VOCABULARY):
                self._try_the_first_within([self._pairs.alone(level)], _ONE_LONG_INPUT / len(others))

    def _try_decoding(self) -> None:
        """Most caches are for inference, and one token has a path of its own. Its axes of length 1 have any stride."""
        ones = [it for size in self._sizes for it in self._pairs.levels(size) if it.settings[size] == 1]
        one_token = tuple(each for each in ones if each.factor in self._space.rows)
        layouts = next((each.levels for each in self._combined if each.kind == "layout"), ())
        margins = self._pairs.levels("memory.margins")
        strided = (
            (*sizes, layout, *margins)
            for sizes in (one_token, *zip(one_token))
            for layout in layouts
            if sizes and layout.name in ("padded", "transposed")
        )
        for levels in filter(None, dict.fromkeys([(*self._inference,), one_token, *strided])):
            self._try_the_first_within([{each.factor: each for each in levels}], _ONE_LONG_INPUT)

    def _try_the_first_within(self, points: Iterable[Point], work: float) -> None:
        fitting = (each for each in points if self._inputs.work(each) <= work * self._task.config.effort)
        if point := next(filter(self._inputs.is_affordable, fitting), None):
            self._try(point)

    def _try_at_other_sizes(self, like: Level) -> None:
        """A refused profile's values, with an aligned length near the one that it stretches."""
        own = next(each.settings for each in self._task.op.profiles if each.name == like.name)
        stretched = [size for size, usual in self._sizes.items() if own.get(size, usual) > usual]
        points = [] if stretched else [self._pairs.alone(like)]
        for size in sorted(stretched, key=own.__getitem__)[-1:]:
            levels = sorted(self._pairs.levels(size), key=lambda it: -it.settings[size])
            aligned = (it for it in levels if _PAST_TWO_BLOCKS <= it.settings[size] <= 1.01 * own[size])
            points = [{**self._pairs.alone(it), like.factor: like} for it in aligned if it.settings[size] % _BLOCK == 0]
        self._try_the_first_within(points, _ONE_LONG_INPUT / 2)

    def _try_pairs(self) -> None:
        effort = self._task.config.effort
        for _ in range(math.ceil(_ALL_INPUTS * effort / EACH_INPUT) if self._combined else 0):
            is_spent = self._spent >= _ALL_INPUTS * effort
            if (is_spent and self._runs >= _FEWEST_INPUTS * effort) or self._refusals > 2 * _MOST_REFUSALS * effort:
                return
            self._pairs.allow(self._most / _CHEAP if is_spent else self._most, is_short=is_spent)
            point = self._pairs.propose() or self._pairs.near(self._closest[1])
            if self._fits(point) and not self._try(point).result:
                self._learn_from(point)

    def _try_dear_sizes(self) -> None:
        """The pairs keep to sizes that are cheap, and so may all lie in a kernel's first block.

        Dear may be the first input's own, and the steps of a reference that loops.
        """
        loops = self._inputs.model.looped_over()
        levels = (level for each in self._combined if each.name in loops for level in self._pairs.levels(each.name))
        steps = [{each.factor: each} for each in levels if each.settings[each.factor] == _PAST_A_BLOCK]
        dear = [
            each for each in ({}, *steps) if self._inputs.work(each) > self._most and self._inputs.is_affordable(each)
        ]
        self._try_other_values_at(dear)

    def _try_other_values_at(self, dear: Sequence[Point]) -> None:
        count = math.ceil(_DEAR_INPUTS * self._task.config.effort)
        for turn, point in enumerate(itertools.islice(self._pairs.each_once(), count) if dear else ()):
            sizes = dear[turn % len(dear)]
            if not self._inputs.is_affordable({**sizes, **point}):
                point = {name: level for name, level in point.items() if level.cost <= 1}
            # The kernel may refuse a way of calling it, or a ragged length.
            tries = {**sizes, **point}, {**sizes, **plainly(point)}, {**dear[0], **plainly(point)}
            for each in {spelled(each.values()): each for each in tries}.values():
                if self._try(each).result:
                    break

    def _try_to_take(self, branches: Branches) -> None:
        """A kernel may keep a path for a length that no class has, such as the width of one model."""
        self._spent, most = 0, _ALL_INPUTS * self._task.config.effort / 2
        for branch, numbers in branches.untaken().items():
            for point in filter(self._inputs.is_affordable, self._points_at(numbers)):
                if branch not in branches.untaken():
                    break
                if (work := self._inputs.work(point)) <= most - self._spent and self._try(point).result:
                    self._try_other_values_at([point] * (branch not in branches.untaken() and work <= _ONE_LONG_INPUT))

    def _points_at(self, numbers: Sequence[int]) -> Iterator[Point]:
        """Each size at those lengths and just past them, and then every two sizes."""
        lengths = sorted({each + more for each in numbers if each not in self._sizes.values() for more in (0, 1)})
        levels = []
        for size in self._free_sizes:
            own = [each.settings[size] for each in self._pairs.levels(size)] or [0]
            allowed = lengths_allowed(size, self._task.op, self._task.config.limits) or lengths
            fitting = (each for each in lengths if max(min(own), _SHORT) <= each <= max(own) and each in allowed)
            levels += [size_level(size, each, self._sizes[size]) for each in fitting]
        yield from map(self._pairs.alone, levels)
        for one, other in itertools.combinations(levels, 2):
            yield from [{**self._pairs.alone(one), other.factor: other}] * (one.factor != other.factor)

    def _fits(self, point: Point) -> bool:
        return self._inputs.work(point) <= self._pairs.most and self._inputs.is_affordable(point)

    def _try(self, point: Point) -> ProfileReport:
        report = self._run(point)
        if self._is_confirmed(point, report):
            raise _FailedError(point)
        if report.result:
            self._coverage.note(report)
            self._pairs.note(
                {name: each for name, each in self._inputs.with_followers(point).items() if point.get(name) is each}
            )
            used = max((each.budget_used for check in report.checks.values() for each in check.measurements), default=0)
            self._closest = max(self._closest, (used, point), key=lambda each: each[0])
        return report

    def _learn_from(self, refused: Point) -> None:
        """The levels that have never run are tried alone, until one is refused. Then the rest of the input runs."""
        new = [each for each in refused.values() if not self._pairs.uses[each]]
        lengths = sorted((each for each in new if each.factor in self._sizes), key=lambda it: it.settings[it.factor])
        if self._refusals < _MOST_REFUSALS * self._task.config.effort:
            options = [each for each in new if any(key.endswith(".option") for key in each.settings)]
            for each in dict.fromkeys([*(each for each in new if each.is_a_guess), *lengths, *options] or new):
                if not self._try_alone(each):
                    break
        else:
            for each in lengths:
                self._pairs.replace(each, None)
        rest = {name: each for name, each in refused.items() if self._pairs.uses[each] or name not in self._sizes}
        rest = {name: each for name, each in rest.items() if each.name not in self._coverage.left_out.get(name, ())}
        for point in (rest, self._pairs.half_of(rest)):
            if 1 < len(point) < len(refused) and self._fits(point) and self._try(point).result:
                return

    def _try_alone(self, level: Level) -> bool:
        point = self._pairs.alone(level)
        for shorter in (each for each in point.values() if each != level and not self._pairs.uses[each]):
            if self._inputs.work({shorter.factor: shorter}) <= self._pairs.most and not self._try_alone(shorter):
                return self._try_alone(level)
        if (report := self._try(point)).result:
            return True
        self._leave_out(level, skip := report.skips[0])
        factor = next(each for each in self._space.factors if each.name == level.factor)
        if (
            factor.kind == "size"
            and not factor.is_asked_for
            and (skip.refusal or not self._inputs.reference_takes(point))
        ):
            self._round_up(factor, level, point)
        return False

    def _leave_out(self, level: Level, skip: Skip) -> None:
        self._coverage.leave_out(level, skip)
        self._pairs.replace(level, None)

    def _round_up(self, factor: Factor, refused: Level, point: Point) -> None:
        """To a multiple that is taken. If all that ever ran are such multiples, the other lengths follow."""
        size, length, usual = factor.name, refused.settings[factor.name], self._task.op.sizes[factor.name]

        def rounded(level: Level, multiple: int) -> Level:
            """To a power of two, without a multiple."""
            own = level.settings[size]
            new = math.ceil(own / multiple) * multiple if multiple else 2 ** (own - 1).bit_length()
            return size_level(size, new, usual, level.group)

        self._refused_lengths.add(refused)
        for multiple in [
            *(each for each in (*_MULTIPLES, usual) if usual % each == 0),
            *[0] * (usual.bit_count() == 1),
        ]:
            if (level := rounded(refused, multiple)) in self._refused_lengths:
                continue
            longer = {**point, size: level}
            if self._pairs.uses[level] or (self._inputs.is_affordable(longer) and self._try(longer).result):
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

    def _run(self, point: Point, redraw: int = 0) -> ProfileReport:
        profile = self._inputs.profile(point)
        profile.redraw = redraw
        before, report = graphs_compiled(), self._examine(profile)
        graphs = graphs_compiled() - before
        has_floor = any(each.measurements for each in report.checks.values())
        self._spent += (
            self._inputs.work(point) * _WITH_BACKWARD**report.has_gradients * _WITH_A_FLOOR**has_floor * report.cost
        )
        self._spent += graphs * _ALL_INPUTS / _MOST_GRAPHS
        self._runs += bool(report.result and len(point) > 1) + graphs * _FEWEST_INPUTS // _MOST_GRAPHS
        self._refusals += not report.result
        return report
