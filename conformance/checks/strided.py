"""Inputs and upstream gradients that are not contiguous."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from conformance.checks.basic import breakdowns
from conformance.checks.rerun import new_faults
from conformance.judging.trial import Finding, ProfileTrial, RunFailedError
from conformance.judging.variant import Variant
from conformance.oracle.problem import Problem


# Each gives the same values with other strides. A repro script includes their source.
def transposed(t: Tensor) -> Tensor:
    return t.mT.contiguous().mT if t.dim() > 1 else t.clone()


def permuted(t: Tensor) -> Tensor:
    return t.transpose(0, 1).contiguous().transpose(0, 1) if t.dim() > 1 else t.clone()


def padded(t: Tensor) -> Tensor:
    return torch.cat([t.flip(-1), t], -1)[..., t.shape[-1] :] if t.dim() else t.clone()


def sliced(t: Tensor) -> Tensor:
    return torch.stack([t, torch.ones_like(t)], -1)[..., 0]


def expanded(t: Tensor) -> Tensor:
    # Full-sized storage, so that a kernel that ignores strides reads wrong values and not foreign memory.
    return torch.cat([t[:1], torch.ones_like(t)])[:1].expand_as(t) if t.dim() else t.clone()


LAYOUTS = {layout.__name__: layout for layout in (transposed, permuted, padded, sliced, expanded)}


class Relayout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, layout: str) -> Tensor:
        return LAYOUTS[layout](tensor).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class StridedInputs(Variant):
    def __init__(self, layout: str, names: Sequence[str]) -> None:
        self.layout, self.names = layout, names
        self.description = f"with {layout} inputs"
        self.recipe = {"layout": layout, "strided_inputs": list(names)}

    def lay_out(self, name: str, tensor: Tensor) -> Tensor:
        relaid: Tensor = Relayout.apply(tensor, self.layout) if name in self.names else tensor.clone()
        return relaid


class StridedUpstream(Variant):
    def __init__(self, layout: str) -> None:
        self.layout = layout
        self.description = f"with the upstream gradient {layout}"
        self.recipe = {"layout": layout, "strided_upstream": True}

    def backward(self, roots: Sequence[Tensor], upstream: Sequence[Tensor], leaves: Mapping[str, Tensor]) -> None:
        super().backward(roots, [LAYOUTS[self.layout](gradient) for gradient in upstream], leaves)


def judge(trial: ProfileTrial) -> list[Finding]:
    problem, findings = trial.problem, []
    fed = problem.named("input", "constant")
    deepest_input = max(problem.tensors[name].dim() for name in fed)
    deepest_output = max(len(shape) for shape in trial.shapes.values())
    for layout, fewest_dims in (("transposed", 2), ("permuted", 3), ("padded", 2), ("sliced", 1)):
        if deepest_input >= fewest_dims:
            findings += _attempt(trial, StridedInputs(layout, fed), problem)
        if deepest_output >= fewest_dims:
            findings += _attempt(trial, StridedUpstream(layout), problem)
    # An expanded tensor repeats its values, which makes another problem of it.
    for name in problem.named("input")[:1]:
        repeated = problem.with_values({name: expanded(problem.tensors[name]).contiguous()})
        findings += _attempt(trial, StridedInputs("expanded", [name]), repeated)
    if deepest_output:
        findings += _attempt(trial, StridedUpstream("expanded"), replace(problem, repeated_upstream=True))
    return findings


def _attempt(trial: ProfileTrial, variant: Variant, problem: Problem) -> list[Finding]:
    try:
        seen = trial.run_variant(variant, problem)
    except RunFailedError as stopped:
        raised = stopped.seen.raised
        refused = raised is not None and raised.phase == "forward" and raised.deliberate
        return [] if refused else breakdowns(trial, stopped.seen, variant)
    findings = new_faults(trial, seen, variant, "strides ignored", problem)
    if problem is trial.problem or not any(trial.gather(bool(findings))):
        return findings
    # Repeated values make rounding errors add up, so only what the strides themselves add counts.
    contiguous = trial.errors(trial.run_variant(Variant(), problem), problem)
    return new_faults(trial, seen, variant, "strides ignored", problem, contiguous)
