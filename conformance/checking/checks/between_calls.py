"""Calls that must not affect each other, as those of a model's layers and of its steps."""

import contextlib
import copy
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from conformance.checking.checks.autograd_modes import NoGrad
from conformance.checking.checks.rerun import new_faults
from conformance.checking.checks.traits import call_again
from conformance.checking.observation import Observation, Stage
from conformance.checking.trial import ProfileTrial, Records, RunFailedError
from conformance.checking.variant import Forward, Tensors, Variant
from conformance.oracle.problem import Problem, draw_operands
from conformance.oracle.runs import CannotJudgeError
from conformance.spec import policy

_KEEPS = "it keeps something from an earlier call"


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


@dataclass
class AfterNan(Variant):
    no_grad: bool

    def describe(self) -> str:
        return "after a call on NaN" + " under no_grad" * self.no_grad

    def expects_gradient(self, name: str) -> bool:
        return not self.no_grad

    def prepare(self, model: nn.Module, inputs: Tensors, leaves: Tensors) -> Forward:
        return NoGrad().prepare(model, inputs, leaves) if self.no_grad else model


def judge_after_nan(trial: ProfileTrial) -> Records | None:
    """Whatever it keeps of the earlier call then shows, even where it is multiplied by zero."""
    problem, variant = trial.problem, AfterNan(trial.profile.settings.get("no_grad", False))
    spoilt = {name: torch.full_like(problem.tensors[name], torch.nan) for name in problem.op.free(problem.operands)}
    earlier = problem.with_values(_usual_integers(problem) | spoilt)
    is_ready = trial.caller.observe(earlier, trial.outlines, variant, stage := Stage()).complete
    # A kernel may keep a plan for a tensor of offsets that it has seen, so only the floats are updated in place.
    stage.inputs = {name: each for name, each in stage.inputs.items() if name in spoilt}
    try:
        seen = trial.run_variant(variant, stage=stage if is_ready else None)
    except RunFailedError as error:
        if trial.refusal_in(error.seen, problem, variant):
            return None
        raise
    return new_faults(trial, seen, variant, _KEEPS, margin=trial.profile.times_budget)


def _usual_integers(problem: Problem) -> dict[str, Tensor]:
    """Those that its sizes alone would give. What an empty segment skips has then been written before."""
    whole = [name for name, each in problem.tensors.items() if not each.is_floating_point()]
    changed, usual = {f"{name}.values" for name in whole}, copy.copy(problem.profile)
    usual.settings = {key: it for key, it in usual.settings.items() if key not in changed}
    with contextlib.suppress(Exception):  # they may not go with its other levels
        drawn = draw_operands(problem.op, usual, problem.seed) if changed & problem.profile.settings.keys() else {}
        if drawn and all(drawn[name].value.shape == problem.tensors[name].shape for name in whole):
            return {name: drawn[name].value.to(problem.tensors[name].device) for name in whole}
    return {}


def judge(trial: ProfileTrial) -> Records:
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
        new_faults(trial, seen, Another(), _KEEPS, other, margin=policy.OTHER_VALUES) for seen in _distinct(others)
    )
    try:
        return records + next(filter(None, faults), [])
    except CannotJudgeError as error:
        trial.leave_out(Another(), error)
        return records


def _distinct(runs: list[Observation]) -> list[Observation]:
    return [runs[0], *(each for each in runs[1:] if each.differences(runs[0]))]
