"""The other ways in which training and inference drive autograd."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from conformance.checking.checks.rerun import new_faults, rerun
from conformance.checking.observation import Observation
from conformance.checking.trial import ProfileTrial, Records, RunFailedError
from conformance.checking.variant import Forward, Tensors, Variant
from conformance.oracle.problem import DIFFERENTIABLE
from conformance.torch_compat import tree_map_only

_MOST_FROZEN_ALONE = 4


@dataclass
class SecondBackward(Variant):
    def describe(self) -> str:
        return "with backward run twice"

    def backward(self, roots: Sequence[Tensor], upstream: Sequence[Tensor], leaves: Tensors) -> None:
        torch.autograd.backward(roots, [gradient.clone() for gradient in upstream], retain_graph=True)
        self.first = {name: leaf.grad.to_dense().clone() for name, leaf in leaves.items() if leaf.grad is not None}
        for leaf in leaves.values():
            leaf.grad = None
        torch.autograd.backward(roots, upstream)


@dataclass
class NoGrad(Variant):
    def describe(self) -> str:
        return "under no_grad"

    def expects_gradient(self, name: str) -> bool:
        return False

    def prepare(self, model: nn.Module, inputs: Tensors, leaves: Tensors) -> Forward:
        # An output that is its input, as in eval-mode dropout, would still lead to a backward pass.
        return torch.no_grad()(lambda tensors: tree_map_only(Tensor, Tensor.detach, model(tensors)))


@dataclass
class Frozen(Variant):
    names: list[str]

    def describe(self) -> str:
        return f"with {', '.join(self.names) if len(self.names) <= _MOST_FROZEN_ALONE else 'the parameters'} frozen"

    def requires_grad(self, name: str) -> bool:
        return name not in self.names


@dataclass
class Checkpointed(Variant):
    reentrant: bool

    def describe(self) -> str:
        return f"under checkpoint(use_reentrant={self.reentrant})"

    def prepare(self, model: nn.Module, inputs: Tensors, leaves: Tensors) -> Forward:
        def positional(*tensors: Tensor) -> tuple[Any, ...]:
            # Copies, so that a kernel that works in place is recomputed from the same values.
            outputs = model({name: tensor.clone() for name, tensor in zip(inputs, tensors, strict=True)})
            return list(outputs), *outputs.values()

        def forward(tensors: Tensors) -> Mapping[str, Any]:
            names, *values = checkpoint(positional, *tensors.values(), use_reentrant=self.reentrant)
            return dict(zip(names, values, strict=True))

        return forward


def is_a_clean_refusal(seen: Observation) -> bool:
    """Of a second backward pass."""
    return seen.stopped is None or (seen.stopped.is_clean and bool(seen.outputs))


def second_backward(trial: ProfileTrial) -> Records:
    try:
        seen = trial.run_variant(twice := SecondBackward())
    except RunFailedError as error:
        if is_a_clean_refusal(error.seen):
            return []
        raise
    first = {name: each.to(trial.problem.place.device) for name, each in getattr(twice, "first", {}).items()}
    first = trial.caller.sharding(trial.problem).joined(first, trial.problem.tensors)
    records = new_faults(trial, seen, twice, "backward overwrites what forward saved")
    return records or new_faults(trial, replace(seen, gradients=first), twice)


def no_grad(trial: ProfileTrial) -> Records | None:
    """An inference path can drop any one option, or be taken only at some sizes."""
    profile = trial.profile
    if not (profile.rerun or profile.is_searched) and trial.problem.op.options.items() <= profile.settings.items():
        return None
    likely = "the inference path differs from the training path"
    seen = trial.run_unless_refused(NoGrad()) if profile.is_searched else trial.run_variant(NoGrad())
    return new_faults(trial, seen, NoGrad(), likely, margin=profile.times_budget) if seen else None


def frozen(trial: ProfileTrial) -> Records:
    names = trial.problem.named(*DIFFERENTIABLE)
    groups = [tuple(trial.problem.named(role)) for role in DIFFERENTIABLE]
    groups += [(name,) for name in names] if len(names) <= _MOST_FROZEN_ALONE else []
    likely = "needs_input_grad misread, or too little saved for backward"
    return [each for group in dict.fromkeys(groups) if group for each in rerun(trial, Frozen([*group]), likely)]


def checkpointed(trial: ProfileTrial) -> Records | None:
    if not hasattr(torch, trial.caller.device.kind):
        trial.skip(f"torch.utils.checkpoint does not run on {trial.caller.device.kind}")
        return None
    likely = "recomputing forward gives another result: state of its own, or randomness that torch does not restore"
    # The reentrant form gives no gradient unless an input has one.
    forms = (False, True) if trial.problem.named("input") else (False,)
    return [each for reentrant in forms for each in rerun(trial, Checkpointed(reentrant), likely)]
