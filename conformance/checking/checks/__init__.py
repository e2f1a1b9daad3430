"""The checks that every op gets, by their public names, in the order in which they run. Comments go into the docs."""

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
    in_bounds,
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
from conformance.checking.verdict import PLAIN_CHECKS
from conformance.spec.formats import FP16
from conformance.spec.op import Op, Profile
from conformance.spec.protocols import Trial
from conformance.spec.space import EARLIER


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
            in_bounds.judge,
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
    "runs": Check(basic.runs, "nothing", on_every_rank=True),  # Forward and backward neither raise, crash nor hang.
    # Outputs and states follow the op's dtype rule and agree with each other, unless autocast may have made some fp32.
    # Running statistics keep their dtype.
    "dtype": Check(basic.dtype, "nothing", on_every_rank=True),
    # Outputs, states and running statistics have the right shape, and values within their budget.
    "forward": Check(basic.forward, "nothing", on_every_rank=True),
    # So have the gradients of all inputs and parameters.
    "backward": Check(basic.backward, "a complete run", of_gradients=True, on_every_rank=True),
    # Backward returns each gradient in its tensor's dtype or a wider one, or in the autocast dtype where autocast runs
    # the op in that. `.grad` cannot show this, since autograd casts it first, so a dispatch mode watches that cast.
    "grad_dtype": Check(grad_dtype.judge, of_gradients=True),
    # Transposed, permuted, channels-last, padded, sliced and expanded inputs and upstream gradients give the same
    # results. So do rows that one more element has misaligned, heads and positions that are swapped in memory, inputs
    # that are interleaved as the halves of a cache are, and transposed or channels-last weights. For each size, one
    # layout also runs where that size is from 4,096 to 20,000.
    "strided": Check(strided.judge, "a complete run"),
    # A second backward after `retain_graph=True` is right.
    "second_backward": Check(autograd_modes.second_backward, of_gradients=True),
    # Gradients are right under a loss scale of 65536, or in fp16 the largest power of two at which they fit. In fp16 it
    # runs on every profile, except for a random op, and for those that may be refused and have no subnormal gradients.
    "loss_scale": Check(loss_scale.judge, "a complete run", of_gradients=True),
    # Forward is right under `torch.no_grad()`. It also runs on each searched input, and on each profile that sets an
    # option.
    "no_grad": Check(autograd_modes.no_grad, "a complete run"),
    # The other gradients are right when some tensors need none.
    "frozen": Check(autograd_modes.frozen, of_gradients=True),
    # Results are right under activation checkpointing, reentrant or not.
    "checkpoint": Check(autograd_modes.checkpointed, of_gradients=True),
    # Under the real `DistributedDataParallel`, every rank ends with the mean of the ranks' own gradients. An op with no
    # parameter gets an fp32 one in front. It also fails if another check holds on rank 0 and fails on another.
    "ranks": _of_the_group(ranks.judge),
}
ON_ACCELERATORS = {
    # On CUDA, results are right on another stream than the default, where the inputs arrive late.
    "side_stream": Check(placement.side_stream),
    # Results are right while another device is current. It needs two, and has never run on hardware.
    "other_device": Check(placement.other_device),
}
ENGINES = {
    # Under `fully_shard`, with fp32 master parameters and compute in the cell's B dtype, results are right and the
    # gradients are the mean of the ranks' own. It reduces in B, and again in fp32.
    "fsdp2": _of_the_group(engines.fsdp2),
    # The same holds under DDP with that compression hook.
    "fp16_compress": _of_the_group(functools.partial(engines.compressed, "fp16")),
    # Likewise. It is skipped without NCCL or XCCL, where PyTorch refuses it.
    "bf16_compress": _of_the_group(functools.partial(engines.compressed, "bf16")),
    # With an infinite upstream gradient on the last rank, every rank skips the step, and without one every rank takes
    # it. It applies where the parameters are fp32.
    "grad_scaler": _of_the_group(engines.grad_scaler),
}
# An op's own check may have one of these names, and then takes its place.
ACROSS_CALLS = {
    # Calls do not affect each other: a second call, one between a forward and its backward pass, one before the results
    # are read, and one after the inputs and parameters were updated in place. Some searched inputs also follow a call
    # whose floats were all NaN. With a plain reference, a module also goes from the example to a long input and back.
    "between_calls": Check(between_calls.judge, "a complete run"),
    # Where rows are independent, they are right in batches of 1, 2, 4 and 8, and at the end of one of about 600.
    "other_batches": Check(batches.other_batches),
    # A NaN or inf in an operand or an upstream gradient reaches what depends on it, as GradScaler needs. Kernels spread
    # them differently, so one element that is not finite is enough, and a kernel may raise. A single NaN must not
    # vanish from every result, and where both sides are infinite, most signs must agree. Weights get only NaN. An
    # output may answer an infinite operand with its finite limit.
    "nan_and_inf": Check(nan_and_inf.judge),
    # Every configuration of a `triton.autotune` kernel is right, on the example and at each other size, and so is the
    # call that tunes it. A searched size gets the middle one and the last. The other checks use the first, so that no
    # verdict depends on a timing.
    "autotuned": Check(autotuned.judge, "a complete run"),
}
PROMISED = {
    # A second call gives the same bits, forward and backward, on every profile.
    "repeatable": Check(traits.repeatable, "a complete run"),
    # A row's output has the same bits in each batch of `other_batches`.
    "batch_invariant": Check(traits.batch_invariant),
    # The last rows of a batch of over 2³¹ elements are right. It needs an accelerator with room for that, and has run
    # only at a smaller limit on the CPU.
    "past_int32": Check(batches.past_int32),
}
OF_ALL_RUNS = {
    # Inputs, parameters and upstream gradients hold what they held before, after every call and in every layout.
    "inputs_untouched": Check(basic.inputs_untouched, "a complete run", on_every_rank=True),
    # A kernel that stores through pointers, as in Triton or C++, writes nothing past the end of a tensor that it has
    # made with `torch.empty`, `torch.zeros` or their like. One further call of the first profile shows whether it is
    # such a kernel, and from then on each of those tensors has a margin of 64 KiB. That holds on one rank, and
    # for the first 256 tensors or 256 MiB of a call.
    "in_bounds": Check(in_bounds.judge, "a complete run"),
}
# A searched input is called plainly, and then once with all that it changes about the call.
OF_THE_PLAIN_CALL = {name: GENERAL[name] for name in PLAIN_CHECKS}
OF_THE_SEARCH = {
    # No result changes when the elements that the reference does not read hold 300 or NaN, when each tensor lies in a
    # margin of NaN, or when `torch.empty` returns NaN. Nothing is written into that margin, or into a slice's gaps.
    "unread_memory": Check(calls.judge, "a searched input"),
    # With a plain reference, results stay right when an argument has the same values in fp32 in the place of a half
    # dtype, or in the other of int32 and int64. The kernel may return any dtype, and raise any error but `IndexError`.
    "other_dtypes": Check(calls.judge_other_dtypes, "a searched input"),
}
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
    if profile.invented:  # its dtype, and what a kernel may then write to, are not known
        return {name: GENERAL[name] for name in ("forward", "backward")}
    further = calls.Called.of(profile).check
    check = {further: OF_THE_SEARCH.get(further, OF_THE_SEARCH[calls.UNREAD_MEMORY])} if further else {}
    check.setdefault("no_grad", GENERAL["no_grad"])
    check["autotuned"] = ACROSS_CALLS["autotuned"]
    if EARLIER in profile.settings:
        check["between_calls"] = ACROSS_CALLS["between_calls"]
    of_all_runs = {"in_bounds": OF_ALL_RUNS["in_bounds"]} if profile.asks_for_writes else OF_ALL_RUNS
    return OF_THE_PLAIN_CALL | check | of_all_runs


def _own_check(judge: Callable[[Trial], Sequence[str] | None], trial: ProfileTrial) -> Records | None:
    problems = judge(trial)
    records = [each for seen in trial.repeats for each in new_faults(trial, seen, traits.Again())]
    trial.repeats.clear()
    return None if problems is None else [*(trial.failure("other", remark=problem) for problem in problems), *records]
