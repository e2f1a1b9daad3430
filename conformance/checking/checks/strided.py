"""Inputs and upstream gradients that are not contiguous."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, replace

import torch
from torch import Tensor, nn

from conformance.checking.checks.rerun import new_faults
from conformance.checking.trial import ProfileTrial, Records, RunFailedError
from conformance.checking.variant import Forward, Tensors, Variant
from conformance.oracle.problem import Problem
from conformance.oracle.runs import CannotJudgeError
from conformance.spec.profiles import wanted_settings

_LONG = range(4096, 20_000)  # a size of such a length gets one layout, for the paths that only long inputs take
_BREAKS = "it breaks on these strides. If it is not meant to take them, have it raise or assert that, or skip strided"


# Each gives the same values with other strides. `contiguous()` would keep that of an axis of length 1.
def transposed(t: Tensor) -> Tensor:
    return t.mT.clone(memory_format=torch.contiguous_format).mT if t.dim() > 1 else t.clone()


def permuted(t: Tensor) -> Tensor:
    return t.transpose(0, 1).clone(memory_format=torch.contiguous_format).transpose(0, 1) if t.dim() > 1 else t.clone()


def heads_inside(t: Tensor) -> Tensor:
    return t.transpose(1, 2).clone(memory_format=torch.contiguous_format).transpose(1, 2) if t.dim() > 2 else t.clone()


def channels_last(t: Tensor) -> Tensor:
    return t.movedim(1, -1).contiguous().movedim(-1, 1) if t.dim() > 1 else t.clone()


def padded(t: Tensor) -> Tensor:
    return torch.cat([t[..., 1:], t[..., :1], t], -1)[..., t.shape[-1] :] if t.dim() else t.clone()


def pitched(t: Tensor) -> Tensor:
    return torch.cat([t, t[..., :1]], -1)[..., : t.shape[-1]] if t.dim() else t.clone()


def interleaved(t: Tensor) -> Tensor:
    return torch.stack([t, torch.ones_like(t)], 1)[:, 0] if t.dim() > 2 else t.clone()


def sliced(t: Tensor) -> Tensor:
    return torch.stack([t, torch.ones_like(t)], -1)[..., 0]


def misaligned(t: Tensor) -> Tensor:
    return torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape)


def expanded(t: Tensor) -> Tensor:
    # Full-sized storage, so that a kernel that ignores strides reads wrong values and not foreign memory.
    return torch.cat([t[:1], torch.ones_like(t)])[:1].expand_as(t) if t.dim() else t.clone()


@dataclass(frozen=True)
class Layout:
    apply: Callable[[Tensor], Tensor]
    fewest_dims: int
    words: str
    group: str = ""  # of those that stand in for each other in the search
    is_checked: bool = True  # by the check of strides
    is_searched: bool = True


LAYOUTS = {
    each.apply.__name__: each
    for each in (
        Layout(transposed, 2, "is transposed"),
        Layout(permuted, 3, "has its first two dimensions swapped in memory", "transposed"),
        Layout(heads_inside, 4, "has its second and third dimensions swapped in memory", "transposed"),
        Layout(channels_last, 4, "is channels-last"),
        Layout(padded, 2, "is a slice of wider rows"),
        Layout(pitched, 2, "is a slice of rows that are one element wider", is_searched=False),
        Layout(interleaved, 3, "takes turns with another tensor, block by block", "padded"),
        Layout(sliced, 1, "has a gap after each element"),
        Layout(misaligned, 1, "starts one element past an aligned address", "sliced", is_checked=False),
    )
}


@dataclass
class Strided(Variant):
    layout: Callable[[Tensor], Tensor]

    def __repr__(self) -> str:
        arguments = [self.layout.__name__, *map(repr, astuple(self)[1:])]
        return f"{type(self).__name__}({', '.join(arguments)})"


@dataclass(repr=False)
class StridedInputs(Strided):
    names: list[str]

    def describe(self) -> str:
        return f"with {self.layout.__name__} inputs"

    def pose(self, problem: Problem) -> Problem:
        """An expanded tensor repeats its values, which makes another problem of it."""
        if self.layout is not expanded:
            return problem
        return problem.with_values({name: expanded(problem.tensors[name]).contiguous() for name in self.names})

    def lay_out(self, name: str, tensor: Tensor) -> Tensor:
        relaid = tensor.clone()
        if name in self.names:
            relaid.data = self.layout(relaid.data)  # behind autograd's back, so that each element keeps its gradient
        return relaid


@dataclass(repr=False)
class StridedWeights(Strided):
    names: list[str]

    def describe(self) -> str:
        return f"with {self.layout.__name__} weights"

    def prepare(self, model: nn.Module, inputs: Tensors, leaves: Tensors) -> Forward:
        for name in self.names:
            leaves[name].data = self.layout(leaves[name].data)
        return model


@dataclass(repr=False)
class StridedUpstream(Strided):
    def describe(self) -> str:
        return f"with the upstream gradient {self.layout.__name__}"

    def pose(self, problem: Problem) -> Problem:
        return replace(problem, repeated_upstream=True) if self.layout is expanded else problem

    def backward(self, roots: Sequence[Tensor], upstream: Sequence[Tensor], leaves: Tensors) -> None:
        for gradient in upstream:
            gradient.data = self.layout(gradient.data)  # so that what the kernel writes to it shows
        torch.autograd.backward(roots, upstream)


def judge(trial: ProfileTrial) -> Records | None:
    problem, fed, op = trial.problem, trial.problem.named("input", "constant"), trial.problem.op
    if not (trial.profile.rerun or _is_first_with_a_long_size(trial)):
        return None
    if op.random:
        trial.skip("strides change which element gets which random number")
        return None
    deepest_input = max((problem.tensors[name].dim() for name in fed), default=0)
    deepest_output = max((len(each.shape) for each in trial.outlines.values() if each.has_gradient), default=0)
    variants: list[Variant] = []
    every = [each for each in LAYOUTS.values() if each.is_checked]
    for layout in every if trial.profile.rerun else [LAYOUTS["padded" if deepest_input > 1 else "sliced"]]:
        if deepest_input >= layout.fewest_dims:
            variants.append(StridedInputs(layout.apply, fed))
        if deepest_output >= layout.fewest_dims and layout.apply is not interleaved:
            variants.append(StridedUpstream(layout.apply))
    if trial.profile.rerun:
        variants += [
            StridedInputs(expanded, [name])
            for name in op.expandable(problem.operands)[:1]
            if name not in trial.overwrites
        ]
        variants += [StridedUpstream(expanded)] * bool(deepest_output)
        variants += _strided_weights(problem)
    return [record for variant in variants for record in _attempt(trial, variant)]


def _strided_weights(problem: Problem) -> list[Variant]:
    """As models have them: matrices that are stored the other way round, and filters with their channels last."""
    dims = {
        name: problem.tensors[name].dim() for name in problem.op.loose_weights(problem.operands) if problem.backward
    }
    layouts = {transposed: [n for n in dims if dims[n] in (2, 3)], channels_last: [n for n in dims if dims[n] > 3]}
    return [StridedWeights(layout, names) for layout, names in layouts.items() if names]


def _is_first_with_a_long_size(trial: ProfileTrial) -> bool:
    op, profile = trial.problem.op, trial.profile
    before = itertools.takewhile(lambda each: each.name != profile.name, trial.limits.profiles_of(op))
    # Those that may be refused, as all derived ones may, cannot stand in for a later one.
    earlier = [wanted_settings(op, each) for each in before if not each.may_be_refused]
    long = [size for size in op.sizes if profile.settings[size] in _LONG]
    return any(all(each[size] not in _LONG for each in earlier) for size in long)


def _attempt(trial: ProfileTrial, variant: Variant) -> Records:
    problem, outlines, baseline = variant.pose(trial.problem), trial.outlines, None
    try:
        seen = trial.run_variant(variant, problem)
    except RunFailedError as error:
        if refusal := trial.refusal_in(error.seen, problem, variant):
            trial.leave_out(variant, f"the kernel raised {refusal}")
            return []
        if problem.operands is not trial.problem.operands and any(trial.gather(bool(error.seen.misshapen))):
            contiguous = trial.caller.observe(problem, outlines, Variant())
            if any(trial.gather(bool(contiguous.misshapen))):
                trial.leave_out(variant, "its results have other shapes when its values repeat")
                return []
        if (stopped := error.seen.stopped) and stopped.in_forward:
            stopped.failure.likely = _BREAKS
        return [*error.seen.breakdowns]
    try:
        if problem is not trial.problem:
            # Repeated values make rounding errors add up, so only what the strides themselves add counts.
            contiguous = trial.run_variant(Variant(), problem)
            if seen.repeats(contiguous):
                return []
            baseline = trial.errors(contiguous, problem, screens=False)
        return new_faults(trial, seen, variant, "strides ignored", problem, baseline)
    except CannotJudgeError as error:  # such as the inverse of a matrix whose rows repeat
        trial.leave_out(variant, error)
        return []
