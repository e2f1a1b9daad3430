"""Under a real data-parallel engine, every rank ends with the mean of the ranks' own gradients."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from conformance.checking.checks.rerun import new_faults
from conformance.checking.observation import snapshot
from conformance.checking.trial import ProfileTrial, Records
from conformance.checking.variant import Tensors, Variant
from conformance.oracle.compare import compare
from conformance.oracle.expected_tensor import ExpectedTensor
from conformance.spec.formats import FORMATS, NumberFormat, format_of


@dataclass
class Reduced(Variant):
    """Keeps each parameter's own gradient, from before the engine reduces it."""

    def reduces_in(self, gradient: torch.dtype) -> NumberFormat:
        return format_of(gradient)

    def prepare(self, model: nn.Module, inputs: Tensors, leaves: Tensors) -> Any:
        self.own: dict[str, Tensor] = {}
        self.state = {name: leaf for name, leaf in leaves.items() if name not in inputs}
        if not self.state:  # something to reduce: an fp32 zero, added to the first input
            name, x = next(iter(leaves.items()))
            self.state["upstream_bias"] = model.shift = nn.Parameter(torch.zeros(x.shape[-1:], device=x.device))
            model.register_forward_pre_hook(lambda _, fed: fed[0] | {name: (fed[0][name] + model.shift).to(x.dtype)})
        return self.parallelise(model)

    def watch(self, parameters: Tensors) -> None:
        for name, each in parameters.items():
            each.register_hook(lambda g, name=name: None if g is None else self.own.update({name: g.cpu().clone()}))

    def parallelise(self, model: nn.Module) -> Any:
        raise NotImplementedError

    def reduced(self, name: str) -> Tensor | None:
        return self.state[name].grad


@dataclass(kw_only=True)
class DataParallel(Reduced):
    compress: str | None = None  # the half format of a compression hook

    def describe(self) -> str:
        return f"under DDP with {self.compress}_compress_hook" if self.compress else "under DistributedDataParallel"

    def reduces_in(self, gradient: torch.dtype) -> NumberFormat:
        return FORMATS[self.compress] if self.compress else format_of(gradient)

    def parallelise(self, model: nn.Module) -> Any:
        self.watch(self.state)
        wrapped = under_ddp(model)
        if self.compress:
            from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

            wrapped.register_comm_hook(None, getattr(default_hooks, self.compress + "_compress_hook"))
        return wrapped


def under_ddp(model: nn.Module) -> nn.parallel.DistributedDataParallel:
    # Broadcasting buffers is no part of the kernel, and raises under autocast to the other half dtype.
    wrapped = nn.parallel.DistributedDataParallel(model, init_sync=False)
    wrapped.broadcast_buffers = False  # as an argument, its name depends on the version of torch
    return wrapped


def judge(trial: ProfileTrial) -> Records | None:
    return None if trial.caller.link.world_size == 1 else judge_reduction(trial, DataParallel())


def judge_reduction(trial: ProfileTrial, parallel: Reduced) -> Records:
    seen = trial.run_variant(parallel)
    # A kernel that writes .grad itself goes round the hooks.
    first = trial.first.gradients
    seen.gradients |= {name: first[name] for name in parallel.state if name in first}
    seen.gradients |= {name: snapshot(gradient) for name, gradient in parallel.own.items()}
    records = new_faults(trial, seen, parallel)
    everyones = trial.gather({name: seen.gradients[name] for name in parallel.state if name in seen.gradients})
    for name, parameter in parallel.state.items():
        nothing, gradient = torch.zeros(parameter.shape, dtype=parameter.dtype), parallel.reduced(name)
        reduced = nothing if gradient is None else snapshot(gradient)
        own = torch.stack([each.get(name, nothing).double() for each in everyones])
        formats = [format_of(reduced.dtype), parallel.reduces_in(reduced.dtype)]
        largest = min(each.largest for each in formats)
        # Nothing is expected where a rank's own gradient overflows the reduction's dtype.
        mean = own.mean(0).masked_fill((own.isfinite() & (own.abs() > largest)).any(0), torch.nan)
        spacing = torch.maximum(*(each.spacing(own.abs().mean(0).nan_to_num(0, 0, 0)) for each in formats))
        error = compare(reduced, ExpectedTensor(mean, len(own) / 12 * spacing.square(), mean), largest)
        records.append(trial.measurement(name, error))
        if error.budget_used > 1:
            likely = "a gradient bypasses the reduction or is rounded after it"
            records.append(trial.wrong_values(("gradient", name), error, parallel, likely=likely, reduced=True))
    return records
