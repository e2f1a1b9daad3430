"""Running the inputs of one search, and keeping count of what they cost and show."""

import math
import random
from collections.abc import Callable, Iterable, Sequence

from conformance.checking.search.coverage import Coverage
from conformance.checking.search.inputs import EACH_INPUT, Inputs
from conformance.checking.search.pairs import Pairs, Point
from conformance.checking.task import Task
from conformance.checking.verdict import ProfileReport
from conformance.oracle.place import Place
from conformance.oracle.problem import derive_seed
from conformance.spec.op import Profile
from conformance.spec.space import EARLIER, SEARCH, Space
from conformance.torch_compat import graphs_compiled

# The amounts of work are for an effort of 1.
ALL_INPUTS, FEWEST_INPUTS = 60_000_000, 60
_ONE_INPUT = 1_500_000
_WITH_BACKWARD, _WITH_A_FLOOR = 2, 3  # times the work
_MOST_GRAPHS = 12  # each takes torch.compile seconds
_REDRAWS = 3


class FailedError(Exception):
    def __init__(self, point: Point) -> None:
        self.point = point


class Tries:
    def __init__(
        self,
        task: Task,
        space: Space,
        examine: Callable[[Profile], ProfileReport],
        named: Sequence[ProfileReport],
        place: Place,
    ) -> None:
        self.task, self.space, self._examine, self.effort = task, space, examine, task.config.effort
        self.inputs, self.coverage = Inputs(task.op, space, place), Coverage(space, named)
        self.refused_profiles = {skip.name for each in named for skip in each.skips if skip.refusal}
        learns = any(each.has_gradients for each in named)
        # Other dtypes, and the gradients of a kernel for inference, are tried once and not with everything else.
        apart = ("dtype", "profile", "invented", *["gradient"] * (not learns))
        self.combined = [each for each in space.factors if each.kind not in apart]
        self.free_sizes = [each.name for each in self.combined if each.kind == "size" and not each.is_asked_for]
        levels = (level for each in self.combined for level in each.levels)
        self.inference = [each for each in levels if {EARLIER, "no_grad"} & each.settings.keys()]
        self.usual_work = EACH_INPUT + _ONE_INPUT * math.sqrt(self.effort)  # the most for a paired input
        short = {size: range(2, length) for size, length in self.inputs.usual.items()}  # 1 is a case of its own
        generator = random.Random(derive_seed(task.config.seed, SEARCH))
        self.pairs = Pairs(self.combined, self.inputs.work, self.usual_work, generator, short)
        self.spent, self.runs, self.refusals = 0.0, 0, 0
        self.closest: tuple[float, Point] = 0.0, {}  # to failing, with the share of its budget that it used
        self.failures: dict[str, ProfileReport] = {}

    def attempt(self, point: Point) -> ProfileReport:
        """Raises FailedError if it fails."""
        report = self.run(point)
        if self._is_confirmed(point, report):
            raise FailedError(point)
        if report.result:
            self.coverage.note(report)
            self.pairs.note(
                {name: each for name, each in self.inputs.with_followers(point).items() if point.get(name) is each}
            )
            used = max((each.budget_used for check in report.checks.values() for each in check.measurements), default=0)
            self.closest = max(self.closest, (used, point), key=lambda each: each[0])
        return report

    def attempt_the_first_within(self, points: Iterable[Point], work: float) -> None:
        fitting = (each for each in points if self.inputs.work(each) <= work * self.effort)
        if point := next(filter(self.inputs.is_affordable, fitting), None):
            self.attempt(point)

    def fails(self, point: Point) -> bool:
        return self.inputs.profile(point).name in self.failures or self._is_confirmed(point, self.run(point))

    def fits(self, point: Point) -> bool:
        return self.inputs.work(point) <= self.pairs.most and self.inputs.is_affordable(point)

    def has_spent(self, share: float = 1) -> bool:
        return self.spent >= ALL_INPUTS * self.effort * share

    def run(self, point: Point, redraw: int = 0) -> ProfileReport:
        profile = self.inputs.profile(point)
        profile.redraw = redraw
        before, report = graphs_compiled(), self._examine(profile)
        graphs = graphs_compiled() - before
        has_floor = any(each.measurements for each in report.checks.values())
        self.spent += (
            self.inputs.work(point) * _WITH_BACKWARD**report.has_gradients * _WITH_A_FLOOR**has_floor * report.cost
        )
        self.spent += graphs * ALL_INPUTS / _MOST_GRAPHS
        self.runs += bool(report.result and len(point) > 1) + graphs * FEWEST_INPUTS // _MOST_GRAPHS
        self.refusals += not report.result
        return report

    def _is_confirmed(self, point: Point, report: ProfileReport) -> bool:
        """Among so many inputs, one may fail by bad luck. Other values of its kind then pass."""
        if not (report.checks_failed and any(self.run(point, redraw + 1).checks_failed for redraw in range(_REDRAWS))):
            return False
        self.failures[report.profile] = report
        return True
