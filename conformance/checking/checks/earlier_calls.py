"""An earlier call that was unlike this one must leave no trace."""

import contextlib
import copy
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from conformance.checking.checks.autograd_modes import NoGrad
from conformance.checking.checks.rerun import new_faults
from conformance.checking.checks.traits import KEEPS
from conformance.checking.observation import Stage
from conformance.checking.trial import ProfileTrial, Records
from conformance.checking.variant import Forward, Tensors, Variant
from conformance.deriving.modules import module_of
from conformance.oracle.problem import Problem, draw_operands
from conformance.oracle.runs import CannotJudgeError
from conformance.spec.op import OtherProblem
from conformance.spec.profiles import Limits

_PAST_A_TABLE = range(1024, 10_000)  # lengths for which a cache has to grow


@dataclass
class AfterNan(Variant):
    no_grad: bool

    def describe(self) -> str:
        return "after a call on NaN" + " under no_grad" * self.no_grad

    def expects_gradient(self, name: str) -> bool:
        return not self.no_grad

    def prepare(self, model: nn.Module, inputs: Tensors, leaves: Tensors) -> Forward:
        return NoGrad().prepare(model, inputs, leaves) if self.no_grad else model


def after_nan(trial: ProfileTrial) -> Records | None:
    """Whatever it keeps of the earlier call then shows, even where it is multiplied by zero."""
    problem, variant = trial.problem, AfterNan(trial.profile.settings.get("no_grad", False))
    spoilt = {name: torch.full_like(problem.tensors[name], torch.nan) for name in problem.op.free(problem.operands)}
    earlier = problem.with_values(_usual_integers(problem) | spoilt)
    is_ready = trial.caller.observe(earlier, trial.outlines, variant, stage := Stage()).complete
    # A kernel may keep a plan for a tensor of offsets that it has seen, so only the floats are updated in place.
    seen = trial.run_unless_refused(variant, stage=stage.keeping(spoilt) if is_ready else None)
    return new_faults(trial, seen, variant, KEEPS, margin=trial.profile.times_budget) if seen else None


def _usual_integers(problem: Problem) -> dict[str, Tensor]:
    """Those that its sizes alone would give. What an empty segment skips has then been written before."""
    whole = [name for name, each in problem.tensors.items() if not each.is_floating_point()]
    if not (changed := {f"{name}.values" for name in whole} & problem.profile.settings.keys()):
        return {}
    usual = copy.copy(problem.profile)
    usual.settings = {key: it for key, it in usual.settings.items() if key not in changed}
    with contextlib.suppress(Exception):  # they may not go with its other levels
        drawn = draw_operands(problem.op, usual, problem.seed)
        if all(drawn[name].value.shape == problem.tensors[name].shape for name in whole):
            return {name: drawn[name].value.to(problem.tensors[name].device) for name in whole}
    return {}


@dataclass
class AfterShorter(Variant):
    def describe(self) -> str:
        return "after a shorter call"


@dataclass
class AfterLonger(Variant):
    def describe(self) -> str:
        return "at the example's sizes, after this longer call"

    def pose(self, problem: Problem) -> Problem:
        """A module keeps its weights."""
        op, first = problem.op, Limits().fit(problem.op, problem.op.profiles[0])
        first.name, first.settings = problem.profile.name, {**first.settings, **op.few_rows}
        allowance, weights = problem.allowance, problem.named("parameter", "buffer")
        short = Problem.draw(op, first, allowance.precision, allowance.device, problem.seed, place=problem.place)
        if any(short.tensors[name].shape != problem.tensors[name].shape for name in weights):
            raise CannotJudgeError("a weight among its arguments has grown too")
        return replace(short, backward=problem.backward).with_values({n: problem.tensors[n] for n in weights})


def at_other_sizes(trial: ProfileTrial) -> Records | None:
    """A function keeps its caches from one input to the next anyway, but a module is lent afresh for each."""
    problem, op = trial.problem, trial.problem.op
    is_long = any(trial.profile.settings[n] in _PAST_A_TABLE and it < _PAST_A_TABLE.start for n, it in op.sizes.items())
    is_alone = trial.caller.link.world_size == 1 and not isinstance(trial.profile, OtherProblem)
    if not (is_long and is_alone and op.plain is not None and module_of(trial.caller.kernel)) or op.random:
        return None
    try:
        outlines, stage = trial.oracle(short := AfterLonger().pose(problem)).summary.outlines, Stage()
    except CannotJudgeError:
        return None
    if not (before := trial.caller.observe(short, outlines, Variant(), stage)).complete:
        return None
    long = trial.run_variant(AfterShorter(), stage=stage.keeping())
    after = trial.run_variant(AfterLonger(), short, outlines, stage=stage.keeping())
    records = new_faults(trial, long, AfterShorter(), KEEPS)
    if not after.repeats(before):
        with contextlib.suppress(CannotJudgeError):
            baseline = trial.errors(before, short, screens=False)
            records += new_faults(trial, after, AfterLonger(), KEEPS, short, baseline)
    return records
