"""Under a real data-parallel engine, every rank ends with the mean of the ranks' own gradients."""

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
from conformance.judging.variant import Variant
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
    reduced_in: torch.dtype | None = None  # if not in the gradient's own dtype

    def __init__(self) -> None:
        self.recipe = {"ddp": True}
        self.own: dict[str, Tensor] = {}
        self.reduced: dict[str, Tensor] = {}

    def prepare(self, subject: Subject, inputs: Mapping[str, Tensor]) -> Any:
        model: nn.Module = subject
        self.parameters = {name: subject.held[name] for name in subject.problem.named("parameter")}
        if not self.parameters:
            model = WithUpstreamBias(subject, inputs)
            self.parameters = {_UPSTREAM: model.bias}
        return self.wrap(model)

    def wrap(self, model: nn.Module) -> Any:
        self.watch(self.parameters)
        # Broadcasting buffers is no part of the kernel, and raises under autocast to the other half dtype.
        return DistributedDataParallel(model, broadcast_buffers=False)

    def watch(self, parameters: Mapping[str, Tensor]) -> None:
        for name, parameter in parameters.items():
            parameter.register_hook(functools.partial(self._keep_own, name))

    def backward(self, roots: Sequence[Tensor], upstream: Sequence[Tensor], leaves: Mapping[str, Tensor]) -> None:
        super().backward(roots, upstream, leaves)
        gradients = {name: each.grad for name, each in self.parameters.items() if each.grad is not None}
        self.reduced = {name: snapshot(self.whole(gradient)) for name, gradient in gradients.items()}

    def whole(self, gradient: Any) -> Any:
        return gradient

    def _keep_own(self, name: str, gradient: Tensor | None) -> None:
        if gradient is not None:
            self.own[name] = snapshot(gradient)


def judge(trial: ProfileTrial) -> list[Finding] | None:
    return None if trial.bench.link.world_size == 1 else judge_reduction(trial, DataParallel())


def judge_reduction(trial: ProfileTrial, parallel: DataParallel) -> list[Finding]:
    seen = trial.run_variant(parallel)
    # A kernel that writes .grad itself goes round the hooks.
    first = trial.first.gradients
    seen.gradients |= {name: first[name] for name in parallel.parameters if name in first} | parallel.own
    findings = new_faults(trial, seen, parallel)
    everyones = trial.gather({name: seen.gradients.get(name) for name in parallel.parameters})
    for name, parameter in parallel.parameters.items():
        nothing = torch.zeros(parameter.shape, dtype=parameter.dtype)
        reduced = parallel.reduced.get(name, nothing)
        own = torch.stack([(nothing if (g := each[name]) is None else g).double() for each in everyones])
        dtypes = [reduced.dtype, parallel.reduced_in or reduced.dtype]
        largest = min(torch.finfo(dtype).max for dtype in dtypes)
        # Nothing is due where a rank's own gradient overflows the reduction's dtype.
        mean = own.mean(0).masked_fill((own.isfinite() & (own.abs() > largest)).any(0), torch.nan)
        spacing = torch.maximum(*(ulp(own.abs().mean(0).nan_to_num(0, 0, 0), dtype) for dtype in dtypes))
        error = compare(reduced, Due(mean, len(own) / 12 * spacing.square(), mean), largest)
        findings.append(trial.measurement(name, error))
        if error.budget_used > 1:
            message = f"{parallel.description}, {name}.grad, against the mean of the ranks' own, {error.describe()}"
            likely = "a gradient bypasses the reduction or is rounded after it"
            recipe = {"look_at": "reduction", **parallel.recipe, **error.bounds}
            findings.append(trial.failure(message, name, likely, **recipe))
    return findings
