"""Running one input after another until one fails or the effort is spent."""

import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from conformance.checking.search.pairs import Pairs, Point
from conformance.checking.search.shrinking import plainly, point_named, shrunk
from conformance.checking.task import Task
from conformance.checking.verdict import ProfileReport
from conformance.deriving.profiles import MOST_WORK
from conformance.deriving.work import WorkModel, work_at
from conformance.oracle.place import Place
from conformance.oracle.problem import derive_seed
from conformance.results.model import CheckResult, Searched
from conformance.spec.op import Profile, SearchedProfile
from conformance.spec.space import SEARCH, Factor, Level, Space, is_searched, size_level, spelled
from conformance.torch_compat import graphs_compiled

# Work is counted in the elements that the reference's forward pass makes. These are for an effort of 1.
_EACH_INPUT = 100_000  # what one costs, however small
_ALL_INPUTS = 60_000_000
_FEWEST_INPUTS, _CHEAP = 60, 4  # past the budget, they get this part of the work of one input
_WITH_BACKWARD, _WITH_A_FLOOR = 2, 3  # times the work
_MOST_GRAPHS = 12  # each takes torch.compile seconds
_ONE_INPUT = 1_500_000
_ONE_LONG_LOOP = 60_000_000  # most of it is the cost of calls, which takes no memory
_PAST_A_BLOCK, _PAST_TWO_BLOCKS = 129, 512
_MULTIPLES = (2, 4, 8, 16, 32, 64, 128)
_MOST_REFUSALS = 120  # after so many, no more limits of the kernel are looked for; after twice as many, it ends
_DEAR_INPUTS = 16
_OPTIONS_ALONE = 2  # levels of each
_REDRAWS = 3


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
        self._task, self._space, self._examine, self._place, effort = task, space, examine, place, task.config.effort
        self._sizes = {name: space.base.get(name, length) for name, length in task.op.sizes.items()}
        self._model: WorkModel = space.work or WorkModel.of(task.op, space.base, self._sizes, place)
        self._taken = {size: {each.result.sizes[size] for each in named if each.result} for size in self._sizes}
        learns = any(each.has_gradients for each in named)
        # Other dtypes, and the gradients of a kernel for inference, are tried once and not with everything else.
        self._combined = [each for each in space.factors if each.kind not in ("dtype", *["gradient"] * (not learns))]
        self._tied: dict[str, Sequence[str]] = {}  # by size: those that the kernel demands to be equal to it
        self._most = _EACH_INPUT + _ONE_INPUT * math.sqrt(effort)
        self._pairs = Pairs(
            self._combined, self._work, self._most, random.Random(derive_seed(task.config.seed, SEARCH))
        )
        self._spent, self._runs, self._inputs, self._refusals = 0.0, 0, 0, 0
        self._refused_lengths: set[Level] = set()
        self._refused: list[str] = []
        self._checks: set[str] = set()
        self._closest: tuple[float, Point] = 0.0, {}
        self._failures: dict[str, ProfileReport] = {}
        self._left_out: dict[str, dict[str, str]] = {}  # by factor and level, why

    def explore(self) -> Iterator[ProfileReport]:
        """The failing input, if there is one, and then what was tried."""
        try:
            for name in filter(is_searched, self._task.config.suspects):
                self._try(point_named(name, self._task.op, self._space))
            self._find_tied_sizes()
            self._try_alone_what_must_be()
            self._try_pairs()
            self._try_dear_sizes()
        except _FailedError as error:
            yield self.explained(error.point)
        yield self._summary()

    def explained(self, point: Point) -> ProfileReport:
        """The report of the plainest input like that failing one."""
        point = shrunk(point, self._space.factors, self._is_affordable, self.fails)
        told = dict(point)
        for size in (size for size in self._space.true_lengths if size in point):
            true_length = self._space.true_lengths[size]
            true = size_level(size, true_length(point[size].settings[size]), true_length(self._sizes[size]))
            told[size] = replace(point[size], words=true.words, severity=true.severity)
        name, needs = self._profile(point).name, SearchedProfile(self._space.base, [*told.values()]).needs
        needs = replace(needs, input=name, words=needs.words or [self._space.base_words])
        return replace(self._failures[name], when=needs)

    def fails(self, point: Point) -> bool:
        return self._profile(point).name in self._failures or self._is_confirmed(point, self._run(point))

    def _is_confirmed(self, point: Point, report: ProfileReport) -> bool:
        """Among so many inputs, one may fail by bad luck. Other values of its kind then pass."""
        if not (report.checks_failed and any(self._run(point, redraw + 1).checks_failed for redraw in range(_REDRAWS))):
            return False
        self._failures[report.profile] = report
        return True

    def _find_tied_sizes(self) -> None:
        """The reference may let two lengths part that the kernel holds equal, such as those of keys and of values."""
        free = [each.name for each in self._combined if each.kind == "size" and not each.is_asked_for]
        for size in (size for size in free if len(self._taken[size]) == 1):
            usual = self._sizes[size]
            peers = [each for each in free if each != size and self._sizes[each] == usual and self._pairs.levels(each)]
            point = {size: size_level(size, 2 * usual, usual)}
            if peers and self._pairs.levels(size) and self._is_affordable(point) and not self._try(point).result:
                for tied in dict.fromkeys([*((each,) for each in peers), tuple(peers)]):
                    self._tied[size] = tied
                    if self._try(point).result:
                        for level in [level for each in tied for level in self._pairs.levels(each)]:
                            self._pairs.replace(level, None)
                        break
                    del self._tied[size]

    def _try_alone_what_must_be(self) -> None:
        effort = self._task.config.effort
        for factor in self._space.factors:
            for level in factor.levels if factor.is_asked_for or factor.kind in ("gradient", "dtype") else ():
                self._try_alone(level)
            if factor.kind == "size" and max(self._taken[factor.name], default=0) <= _PAST_TWO_BLOCKS:
                long = [
                    each
                    for each in factor.levels
                    if _PAST_TWO_BLOCKS < each.settings[factor.name] < 2048 and each.settings[factor.name] % 2
                ]
                points = [(each, self._pairs.alone(each)) for each in reversed(long)]
                fitting = [
                    each
                    for each, point in points
                    if self._pairs.most < self._work(point) <= _ONE_LONG_LOOP * effort and self._is_affordable(point)
                ]
                for level in fitting[:1]:
                    self._try_alone(level)
        self._spent = 0
        # Beside other changes an option mostly meets short sizes, at which its path may not be taken.
        options = (each for each in self._space.factors if each.kind == "option" and not each.is_asked_for)
        for level in (level for each in options for level in each.levels[: math.ceil(_OPTIONS_ALONE * effort)]):
            if self._fits({level.factor: level}) and self._spent < _ALL_INPUTS * effort / 2:
                self._try_alone(level)

    def _try_pairs(self) -> None:
        effort = self._task.config.effort
        for _ in range(math.ceil(_ALL_INPUTS * effort / _EACH_INPUT) if self._combined else 0):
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
        loops = self._model.looped_over()
        levels = (level for each in self._combined if each.name in loops for level in self._pairs.levels(each.name))
        steps = [{each.factor: each} for each in levels if each.settings[each.factor] == _PAST_A_BLOCK]
        dear = [each for each in ({}, *steps) if self._work(each) > self._most and self._is_affordable(each)]
        count = math.ceil(_DEAR_INPUTS * self._task.config.effort)
        for turn, point in enumerate(itertools.islice(self._pairs.each_once(), count) if dear else ()):
            sizes = dear[turn % len(dear)]
            if not self._is_affordable({**sizes, **point}):
                point = {name: level for name, level in point.items() if level.cost <= 1}
            # The kernel may refuse a way of calling it, or a ragged length.
            tries = {**sizes, **point}, {**sizes, **plainly(point)}, {**dear[0], **plainly(point)}
            for each in {spelled(each.values()): each for each in tries}.values():
                if self._try(each).result:
                    break

    def _fits(self, point: Point) -> bool:
        return self._work(point) <= self._pairs.most and self._is_affordable(point)

    def _try(self, point: Point) -> ProfileReport:
        report = self._run(point)
        if self._is_confirmed(point, report):
            raise _FailedError(point)
        if report.result:
            self._inputs += 1
            self._checks.update(report.checks)
            self._pairs.note(
                {name: each for name, each in self._with_followers(point).items() if point.get(name) is each}
            )
            for size, length in report.result.sizes.items():
                self._taken[size].add(length)
            used = max((each.budget_used for check in report.checks.values() for each in check.measurements), default=0)
            self._closest = max(self._closest, (used, point), key=lambda each: each[0])
        return report

    def _learn_from(self, refused: Point) -> None:
        """The levels that have never run are tried alone, until one is refused. Then the rest of the input runs."""
        new = [each for each in refused.values() if not self._pairs.uses[each]]
        lengths = sorted((each for each in new if each.factor in self._sizes), key=lambda it: it.settings[it.factor])
        if self._refusals < _MOST_REFUSALS * self._task.config.effort:
            others = [each for each in new if each.is_a_guess or any(key.endswith(".option") for key in each.settings)]
            for each in [*lengths, *others] or new:
                if not self._try_alone(each):
                    break
        else:
            for each in lengths:
                self._pairs.replace(each, None)
        rest = {name: each for name, each in refused.items() if self._pairs.uses[each] or name not in self._sizes}
        rest = {name: each for name, each in rest.items() if each.name not in self._left_out.get(name, ())}
        for point in (rest, self._pairs.half_of(rest)):
            if 1 < len(point) < len(refused) and self._fits(point) and self._try(point).result:
                return

    def _try_alone(self, level: Level) -> bool:
        point = self._pairs.alone(level)
        for shorter in (each for each in point.values() if each != level and not self._pairs.uses[each]):
            if self._work({shorter.factor: shorter}) <= self._pairs.most and not self._try_alone(shorter):
                return self._try_alone(level)
        if (report := self._try(point)).result:
            return True
        skip = report.skips[0]
        self._left_out.setdefault(level.factor, {})[level.name] = (
            f"the kernel raised {skip.refusal}" if skip.refusal else str(skip.reason)
        )
        self._refused += [str(level)] * bool(skip.refusal)
        self._pairs.replace(level, None)
        factor = next(each for each in self._space.factors if each.name == level.factor)
        if factor.kind == "size" and not factor.is_asked_for and (skip.refusal or not self._reference_takes(point)):
            self._round_up(factor, level, point)
        return False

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
            if self._pairs.uses[level] or (self._is_affordable(longer) and self._try(longer).result):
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

    def _reference_takes(self, point: Point) -> bool:
        return isinstance(work_at(self._task.op, self._profile(point).settings, self._place), int)

    def _profile(self, point: Point) -> SearchedProfile:
        return SearchedProfile(self._space.base, list(self._with_followers(point).values()))

    def _with_followers(self, point: Point) -> Point:
        levels = (size_level(size, length, self._sizes[size]) for size, length in self._sizes_at(point).items())
        return {**point, **{each.factor: each for each in levels if each != point.get(each.factor)}}

    def _run(self, point: Point, redraw: int = 0) -> ProfileReport:
        profile = self._profile(point)
        profile.redraw = redraw
        before, report = graphs_compiled(), self._examine(profile)
        graphs = graphs_compiled() - before
        has_floor = any(each.measurements for each in report.checks.values())
        self._spent += self._work(point) * _WITH_BACKWARD**report.has_gradients * _WITH_A_FLOOR**has_floor * report.cost
        self._spent += graphs * _ALL_INPUTS / _MOST_GRAPHS
        self._runs += bool(report.result and len(point) > 1) + graphs * _FEWEST_INPUTS // _MOST_GRAPHS
        self._refusals += not report.result
        return report

    def _sizes_at(self, point: Point) -> dict[str, int]:
        lengths = {size: point[size].settings[size] for size in self._sizes if size in point}
        lengths |= {peer: lengths[size] for size in self._tied if size in point for peer in self._tied[size]}
        return lengths | self._space.room.followers(self._sizes | lengths, lengths)

    def _work(self, point: Point) -> float:
        return _EACH_INPUT + self._model.total(self._sizes_at(point)) * math.prod(each.cost for each in point.values())

    def _is_affordable(self, point: Point) -> bool:
        elements = self._model.elements(self._sizes_at(point)) * math.prod(each.cost for each in point.values())
        return elements <= MOST_WORK and self._work(point) <= _ONE_LONG_LOOP

    def _summary(self) -> ProfileReport:
        met, possible = self._pairs.coverage()
        untried = dict(self._space.untried)
        for factor in self._space.factors:
            if left_out := self._left_out.get(factor.name):
                names, why = (
                    ", ".join(list(left_out)[:6]) + " and more" * (len(left_out) > 6),
                    next(iter(left_out.values())),
                )
                untried[factor.name] = why if factor.kind == "gradient" else f"{names} did not run: {why}"
            elif (
                factor.kind == "size"
                and not factor.is_asked_for
                and (longest := max(self._taken[factor.name])) < min(4096, factor.levels[-1].settings[factor.name])
            ):
                untried.setdefault(factor.name, f"it never passed {longest:,}, since that is dear; raise effort")
        if met < possible and not self._failures:
            untried["pairs"] = (
                f"{possible - met:,} of {possible:,} pairs of levels never met in one input; raise effort"
            )
        limited = {each.name for each in self._space.factors if each.kind in ("size", "option", "layout")}
        taken = {str(level) for level, uses in self._pairs.uses.items() if uses and level.factor in limited}
        tried: dict[str, Any] = {"taken": sorted(taken), "refused": sorted({*self._refused} - taken)}
        return ProfileReport(
            SEARCH,
            0,
            checks={name: CheckResult(status="pass") for name in sorted(self._checks)},
            searched=Searched(inputs=self._inputs, pairs=met, possible_pairs=possible, **tried),
            untried=untried,
        )
