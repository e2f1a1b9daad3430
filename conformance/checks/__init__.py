"""The checks that every op gets, by their public names, in the order in which they run."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from conformance.api.op import Op
from conformance.api.protocols import Trial
from conformance.checks import basic, grad_dtype, ranks
from conformance.judging.trial import Finding, ProfileTrial


@dataclass(frozen=True)
class Check:
    # Returns None where the check does not apply.
    judge: Callable[[ProfileTrial], list[Finding] | None]
    needs: Literal["nothing", "a complete run", "further runs"] = "further runs"

    def applies(self, trial: ProfileTrial) -> bool:
        if self.needs == "further runs" and trial.profile.heavy:
            return False
        return self.needs == "nothing" or trial.first.complete


GENERAL = {
    "runs": Check(basic.runs, "nothing"),
    "dtype": Check(basic.dtype, "nothing"),
    "forward": Check(basic.forward, "nothing"),
    "backward": Check(basic.backward, "a complete run"),
    "grad_dtype": Check(grad_dtype.judge),
    "ranks": Check(ranks.judge),
}


def for_op(op: Op) -> dict[str, Check]:
    own = {name: Check(functools.partial(_own_check, judge), "a complete run") for name, judge in op.checks.items()}
    return GENERAL | own


def _own_check(judge: Callable[[Trial], Sequence[str] | None], trial: ProfileTrial) -> list[Finding] | None:
    problems = judge(trial)
    return None if problems is None else [trial.failure(problem) for problem in problems]
