"""What a kernel is checked on."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from conformance.checking.verdict import CheckConfig
from conformance.oracle.expected import Expected, Oracle
from conformance.oracle.kept import Kept
from conformance.oracle.place import Place
from conformance.oracle.problem import Problem
from conformance.results.failure import Failure
from conformance.spec.op import DerivedProfile, Op, OtherProblem, Profile


@dataclass(frozen=True)
class Task:
    op: Op
    config: CheckConfig = field(default_factory=CheckConfig)
    oracle: Oracle = Expected
    stock: Any = None  # the kernel that this one stands in for
    surround: Callable[[], None] = lambda: None  # sets what the kernel is to run under
    world_size: int = 1  # the ranks that a sharded op's problem is drawn for
    cores: int = 1  # that the oracle may use
    kept: Kept | None = None  # the problems that have been drawn

    def problem(self, profile: Profile, device: str, rank: int = 0, place: Place | None = None) -> Problem:
        if isinstance(profile, OtherProblem):
            op = replace(profile.op(), profiles=[Profile(""), profile])
            return replace(self, op=op, kept=None).problem(
                DerivedProfile(profile.name, finds=profile.finds), device, place=place
            )
        fitted = self.config.limits.fit(self.op, profile)
        if self.op.shards:
            fitted.settings["world_size"] = self.world_size
        if self.config.reruns_once:
            fitted.rerun = profile.name == self.config.limits.profiles_of(self.op)[0].name
        config, own_rank = self.config, rank * self.op.differs_by_rank(fitted)

        def draw() -> Problem:
            problem = Problem.draw(self.op, fitted, config.precision, device, config.seed, own_rank, place)
            return replace(problem, backward=config.limits.backward)

        if self.kept is None:
            return draw()
        key = (id(self.op), config.precision, config.limits.backward, place, fitted.name, fitted.redraw, fitted.rerun)
        return self.kept.problem((*key, repr(fitted.settings)), draw)

    def problem_behind(self, failure: Failure, device: str) -> Problem:
        named = (
            each for each in self.op.profiles if each.name == failure.profile and not isinstance(each, OtherProblem)
        )
        return self.problem(next(named, self.op.profiles[0]), device)
