"""What a kernel is checked on."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from conformance.checking.verdict import Terms
from conformance.oracle.expected import Expected, Oracle
from conformance.oracle.kept import Kept
from conformance.oracle.place import Place
from conformance.oracle.problem import Problem
from conformance.results.failure import Failure
from conformance.spec.op import DerivedProfile, Op, OtherProblem, Profile


@dataclass(frozen=True)
class Task:
    op: Op
    terms: Terms = field(default_factory=Terms)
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
        fitted = self.terms.limits.fit(self.op, profile)
        if self.op.shards:
            fitted.settings["world_size"] = self.world_size
        if self.terms.reruns_once:
            fitted.rerun = profile.name == self.terms.limits.profiles_of(self.op)[0].name
        terms, own_rank = self.terms, rank * self.op.differs_by_rank(fitted)

        def draw() -> Problem:
            problem = Problem.draw(self.op, fitted, terms.precision, device, terms.seed, own_rank, place)
            return replace(problem, backward=terms.limits.backward)

        if self.kept is None:
            return draw()
        key = (id(self.op), terms.precision, terms.limits.backward, place, fitted.name, fitted.redraw, fitted.rerun)
        return self.kept.problem((*key, repr(fitted.settings)), draw)

    def problem_behind(self, failure: Failure, device: str) -> Problem:
        named = (
            each for each in self.op.profiles if each.name == failure.profile and not isinstance(each, OtherProblem)
        )
        return self.problem(next(named, self.op.profiles[0]), device)
