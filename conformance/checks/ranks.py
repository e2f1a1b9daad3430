"""Under the real DistributedDataParallel, every rank ends with the mean of the ranks' own gradients."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from conformance.checks.rerun import new_faults
from conformance.judging.observation import snapshot
from conformance.judging.subject import Subject
from conformance.judging.trial import Finding, ProfileTrial
from conformance.judging.variant import Forward, Variant
from conformance.oracle.compare import compare
from conformance.oracle.floor import Due
from conformance.oracle.precision import ulp

_UPSTREAM = "upstream_bias"


class WithUpstreamBias(nn.Module):
    """Gives an op without parameters something to reduce: an fp32 zero added to its first input."""

    def __init__(self, subject: Subject, inputs: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.subject, self.shifted = subject, subject.problem.named("input")[0]
        self.bias = nn.Parameter(torch.zeros(inputs[self.shifted].shape[-1:], device=inputs[self.shifted].device))

    def forward(self, inputs: Mapping[str, Tensor]) -> Any:
        original = inputs[self.shifted]
        return self.subject({**inputs, self.shifted: (original + self.bias).to(original.dtype)})


class DataParallel(Variant):
    description = "under DistributedDataParallel"

    def __init__(self) -> None:
        self.recipe = {"ddp": True}
        self.own: dict[str, Tensor] = {}
        self.reduced: dict[str, Tensor] = {}

    def prepare(self, subject: Subject, inputs: Mapping[str, Tensor]) -> Forward:
        model: nn.Module = subject
        self.parameters = {name: subject.held[name] for name in subject.problem.named("parameter")}
        if not self.parameters:
            model = WithUpstreamBias(subject, inputs)
            self.parameters = {_UPSTREAM: model.bias}
        for name, parameter in self.parameters.items():
            parameter.register_hook(functools.partial(self._keep_own, name))
        # Broadcasting buffers is no part of the kernel, and raises under autocast to the other half dtype.
        return DistributedDataParallel(model, broadcast_buffers=False)

    def backward(self, roots: Sequence[Tensor], upstream: Sequence[Tensor], leaves: Mapping[str, Tensor]) -> None:
        super().backward(roots, upstream, leaves)
        self.reduced = {name: snapshot(each.grad) for name, each in self.parameters.items() if each.grad is not None}

    def _keep_own(self, name: str, gradient: Tensor | None) -> None:
        if gradient is not None:
            self.own[name] = snapshot(gradient)


def judge(trial: ProfileTrial) -> list[Finding] | None:
    if trial.bench.link.world_size == 1:
        return None
    parallel = DataParallel()
    seen = trial.run_variant(parallel)
    # A kernel that writes .grad itself goes round the hooks.
    seen.gradients |= {name: trial.first.gradients[name] for name in parallel.reduced if name in trial.first.gradients}
    seen.gradients |= parallel.own
    findings = new_faults(trial, seen, parallel)
    everyones = trial.gather({name: seen.gradients.get(name) for name in parallel.parameters})
    for name, reduced in parallel.reduced.items():
        own = torch.stack(
            [torch.zeros_like(reduced) if (g := each[name]) is None else g for each in everyones]
        ).double()
        mean = own.mean(0)
        variance = len(own) / 12 * ulp(own.abs().mean(0).nan_to_num(0, 0, 0), reduced.dtype).square()
        error = compare(reduced, Due(mean, variance, mean), torch.finfo(reduced.dtype).max)
        findings.append(trial.measurement(name, error))
        if error.budget_used > 1:
            message = f"{name}.grad, against the mean of the ranks' own gradients, {error.describe()}"
            likely = "a gradient bypasses the reduction or is rounded after it"
            findings.append(trial.failure(message, name, likely, look_at="reduction", ddp=True, **error.bounds))
    return findings
