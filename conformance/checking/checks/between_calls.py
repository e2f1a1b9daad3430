"""Calls that must not affect each other, as those of a model's layers and of its steps."""

from dataclasses import dataclass

from conformance.checking.checks import earlier_calls
from conformance.checking.checks.rerun import new_faults
from conformance.checking.checks.traits import KEEPS, call_again
from conformance.checking.observation import Observation, Stage
from conformance.checking.trial import ProfileTrial, Records
from conformance.checking.variant import Variant
from conformance.oracle.problem import Problem
from conformance.oracle.runs import CannotJudgeError
from conformance.spec import policy


@dataclass
class Another(Variant):
    def describe(self) -> str:
        return "on a later call with other values"

    def pose(self, problem: Problem) -> Problem:
        return problem.another()


@dataclass
class Interrupted(Variant):
    after: str

    def describe(self) -> str:
        return f"with another call after its {self.after} pass"

    def interrupts(self, phase: str) -> bool:
        return phase == self.after


@dataclass
class Updated(Variant):
    def describe(self) -> str:
        return "after its tensors were updated in place"


def judge(trial: ProfileTrial) -> Records | None:
    if trial.profile.is_searched:
        return earlier_calls.after_nan(trial)
    return _among_others(trial) if trial.profile.rerun else earlier_calls.at_other_sizes(trial)


def _among_others(trial: ProfileTrial) -> Records:
    records = call_again(trial)
    problem, other, outlines, obstacle = trial.problem, trial.problem.another(), trial.outlines, None
    try:
        if trial.expected is not None:
            outlines = (expected := trial.oracle(other)).summary.outlines
            obstacle = "on other values, near ties leave its results' shapes open" if expected.unsettled() else None
    except CannotJudgeError as error:
        obstacle = f"on other values, {error}"
    if obstacle := next(filter(None, trial.gather(obstacle)), None):
        trial.skip(obstacle)
        return records
    others: list[Observation] = []

    def call_another(stage: Stage | None = None) -> None:
        others.append(trial.run_variant(Another(), other, outlines, stage=stage))

    for phase in ("forward", "backward") if trial.true_gradients else ("forward",):
        seen = trial.run_variant(variant := Interrupted(phase), meanwhile=call_another)
        records += new_faults(trial, seen, variant, "its calls share a workspace, or a buffer for their results")
    same_shapes = all(other.tensors[name].shape == each.shape for name, each in problem.tensors.items())
    if all(trial.gather(same_shapes)):
        call_another(stage := Stage())
        seen = trial.run_variant(Updated(), stage=stage)
        records += new_faults(trial, seen, Updated(), "it keeps a copy of a tensor, and misses that the tensor changes")
    faults = (
        new_faults(trial, seen, Another(), KEEPS, other, margin=policy.OTHER_VALUES) for seen in _distinct(others)
    )
    try:
        return records + next(filter(None, faults), [])
    except CannotJudgeError as error:
        trial.leave_out(Another(), error)
        return records


def _distinct(runs: list[Observation]) -> list[Observation]:
    return [runs[0], *(each for each in runs[1:] if each.differences(runs[0]))]
