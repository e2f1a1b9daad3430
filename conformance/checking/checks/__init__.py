"""The checks that every op gets, by their public names, in the order in which they run."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from conformance.checking import sampling
from conformance.checking.checks import (
    autograd_modes,
    autotuned,
    basic,
    batches,
    between_calls,
    engines,
    grad_dtype,
    loss_scale,
    nan_and_inf,
    placement,
    ranks,
    strided,
    traits,
)
from conformance.checking.checks.rerun import new_faults
from conformance.checking.search import calls
from conformance.checking.trial import ProfileTrial, Records
from conformance.spec.formats import FP16
from conformance.spec.op import Op, Profile
from conformance.spec.protocols import Trial


@dataclass(frozen=True)
class Check:
    # Returns None where the check does not apply.
    judge: Callable[[ProfileTrial], Records | None]
    needs: Literal["nothing", "a complete run", "a rerun profile", "a searched input"] = "a rerun profile"
    of_gradients: bool = False
    on_every_rank: bool = False  # a further rank can change its outcome

    def size_matters(self, trial: ProfileTrial) -> bool:
        """Whether it must run on the whole of a large example."""
        if self.judge is loss_scale.judge:  # long sums overflow under a scale
            return FP16 in trial.problem.allowance.working
        return self.needs == "nothing" or self.judge in (
            basic.backward,
            basic.inputs_untouched,
            traits.repeatable,
            autotuned.judge,
        )

    def applies(self, trial: ProfileTrial) -> bool:
        # That a kernel has no backward pass is said once.
        if self.of_gradients and not (trial.true_gradients and (trial.has_backward or trial.check == "backward")):
            return False
        if self.needs == "a rerun profile" and not trial.profile.rerun:
            return False
        if self.needs == "a searched input" and not trial.profile.is_searched:
            return False
        return self.needs == "nothing" or trial.first.complete


_of_the_group = functools.partial(Check, of_gradients=True, on_every_rank=True)
GENERAL = {
    "runs": Check(basic.runs, "nothing", on_every_rank=True),
    "dtype": Check(basic.dtype, "nothing", on_every_rank=True),
    "forward": Check(basic.forward, "nothing", on_every_rank=True),
    "backward": Check(basic.backward, "a complete run", of_gradients=True, on_every_rank=True),
    "grad_dtype": Check(grad_dtype.judge, of_gradients=True),
    "strided": Check(strided.judge, "a complete run"),
    "second_backward": Check(autograd_modes.second_backward, of_gradients=True),
    "loss_scale": Check(loss_scale.judge, "a complete run", of_gradients=True),
    "no_grad": Check(autograd_modes.no_grad, "a complete run"),
    "frozen": Check(autograd_modes.frozen, of_gradients=True),
    "checkpoint": Check(autograd_modes.checkpointed, of_gradients=True),
    "ranks": _of_the_group(ranks.judge),
}
ON_ACCELERATORS = {"side_stream": Check(placement.side_stream), "other_device": Check(placement.other_device)}
ENGINES = {
    "fsdp2": _of_the_group(engines.fsdp2),
    "fp16_compress": _of_the_group(functools.partial(engines.compressed, "fp16")),
    "bf16_compress": _of_the_group(functools.partial(engines.compressed, "bf16")),
    "grad_scaler": _of_the_group(engines.grad_scaler),
}
# An op's own check may have one of these names, and then takes its place.
ACROSS_CALLS = {
    "between_calls": Check(between_calls.judge),
    "other_batches": Check(batches.other_batches),
    "nan_and_inf": Check(nan_and_inf.judge),
    "autotuned": Check(autotuned.judge, "a complete run"),
}
PROMISED = {
    "repeatable": Check(traits.repeatable, "a complete run"),
    "batch_invariant": Check(traits.batch_invariant),
    "past_int32": Check(batches.past_int32),
}
OF_ALL_RUNS = {"inputs_untouched": Check(basic.inputs_untouched, "a complete run", on_every_rank=True)}
# A searched input is called plainly, and then once with all that it changes about the call.
OF_THE_PLAIN_CALL = {name: GENERAL[name] for name in ("runs", "dtype", "forward", "backward")}
OF_THE_SEARCH = {calls.UNREAD_MEMORY: Check(calls.judge, "a searched input")}
RESERVED = OF_THE_SEARCH | GENERAL | ON_ACCELERATORS | ENGINES | OF_ALL_RUNS
BUILT_IN = GENERAL | ON_ACCELERATORS | ENGINES | ACROSS_CALLS | PROMISED | OF_THE_SEARCH | OF_ALL_RUNS


def for_op(op: Op) -> dict[str, Check]:
    own = {
        name: Check(functools.partial(_own_check, judge), "a complete run", on_every_rank=True)
        for name, judge in op.checks.items()
    }
    return GENERAL | ON_ACCELERATORS | ENGINES | own | BUILT_IN | own  # the later ones seed the generators anew


def for_sampled() -> dict[str, Check]:
    """For a kernel that draws random numbers of its own."""
    by_distribution = {
        name: replace(GENERAL[name], judge=functools.partial(sampling.judge, kind))
        for name, kind in (("forward", "output"), ("backward", "gradient"))
    }
    return OF_THE_PLAIN_CALL | by_distribution | OF_ALL_RUNS


def for_searched(profile: Profile) -> dict[str, Check]:
    further = calls.Called.of(profile).check
    return OF_THE_PLAIN_CALL | ({further: OF_THE_SEARCH[calls.UNREAD_MEMORY]} if further else {}) | OF_ALL_RUNS


def _own_check(judge: Callable[[Trial], Sequence[str] | None], trial: ProfileTrial) -> Records | None:
    problems = judge(trial)
    records = [each for seen in trial.repeats for each in new_faults(trial, seen, traits.Again())]
    trial.repeats.clear()
    return None if problems is None else [*(trial.failure("other", remark=problem) for problem in problems), *records]
