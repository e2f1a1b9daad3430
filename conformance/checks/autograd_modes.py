"""The other ways in which training and inference drive autograd."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from conformance.checks.rerun import rerun
from conformance.judging.subject import Subject
from conformance.judging.trial import Finding, ProfileTrial, RunFailedError
from conformance.judging.variant import Forward, Variant
from conformance.oracle.problem import DIFFERENTIABLE

_MOST_FROZEN_ALONE = 4


class SecondBackward(Variant):
    description = "with backward run twice"

    def __init__(self) -> None:
        self.recipe = {"second_backward": True}

    def backward(self, roots: Sequence[Tensor], upstream: Sequence[Tensor], leaves: Mapping[str, Tensor]) -> None:
        torch.autograd.backward(roots, [gradient.clone() for gradient in upstream], retain_graph=True)
        for leaf in leaves.values():
            leaf.grad = None
        super().backward(roots, upstream, leaves)


class NoGrad(Variant):
    description = "under no_grad"

    def __init__(self) -> None:
        self.recipe = {"no_grad": True}

    def expects_gradient(self, name: str) -> bool:
        return False

    def prepare(self, subject: Subject, inputs: Mapping[str, Tensor]) -> Forward:
        # An output that is its input, as in eval-mode dropout, would still lead to a backward pass.
        return torch.no_grad()(lambda tensors: {name: _detached(out) for name, out in subject(tensors).items()})


class Frozen(Variant):
    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self.description = f"with {', '.join(names) if len(names) <= _MOST_FROZEN_ALONE else 'the parameters'} frozen"
        self.recipe = {"frozen": list(names)}

    def requires_grad(self, name: str) -> bool:
        return name not in self.names


class Checkpointed(Variant):
    def __init__(self, reentrant: bool) -> None:
        self.reentrant = reentrant
        self.description = f"under checkpoint(use_reentrant={reentrant})"
        self.recipe = {"checkpoint": str(reentrant)}

    def prepare(self, subject: Subject, inputs: Mapping[str, Tensor]) -> Forward:
        names: list[str] = []

        def positional(*tensors: Tensor) -> tuple[Any, ...]:
            # Copies, so that a kernel that works in place is recomputed from the same values.
            outputs = subject({name: tensor.clone() for name, tensor in zip(inputs, tensors, strict=True)})
            names[:] = outputs
            return tuple(outputs.values())

        def forward(tensors: Mapping[str, Tensor]) -> Mapping[str, Any]:
            values = checkpoint(positional, *tensors.values(), use_reentrant=self.reentrant)
            return dict(zip(names, values, strict=True))

        return forward


def second_backward(trial: ProfileTrial) -> list[Finding]:
    try:
        return rerun(trial, SecondBackward(), "backward overwrites what forward saved")
    except RunFailedError as stopped:
        if stopped.seen.raised is None or (stopped.seen.raised.deliberate and stopped.seen.outputs):
            return []  # a clean refusal
        raise


def no_grad(trial: ProfileTrial) -> list[Finding] | None:
    # An inference path can drop any one option, so each profile that sets one is run.
    if not trial.profile.rerun and trial.problem.op.options.items() <= trial.profile.settings.items():
        return None
    return rerun(trial, NoGrad(), "the inference path differs from the training path")


def frozen(trial: ProfileTrial) -> list[Finding]:
    names = trial.problem.named(*DIFFERENTIABLE)
    groups = [tuple(trial.problem.named(role)) for role in DIFFERENTIABLE]
    groups += [(name,) for name in names] if len(names) <= _MOST_FROZEN_ALONE else []
    likely = "needs_input_grad misread, or too little saved for backward"
    return [each for group in dict.fromkeys(groups) if group for each in rerun(trial, Frozen(group), likely)]


def checkpointed(trial: ProfileTrial) -> list[Finding] | None:
    if not hasattr(torch, trial.bench.device.kind):
        trial.skipped.append(f"check checkpoint (torch.utils.checkpoint does not run on {trial.bench.device.kind})")
        return None
    likely = "recomputing forward gives another result: state of its own, or randomness that torch does not restore"
    return [each for reentrant in (False, True) for each in rerun(trial, Checkpointed(reentrant), likely)]


def _detached(output: Any) -> Any:
    return output.detach() if isinstance(output, Tensor) else output
