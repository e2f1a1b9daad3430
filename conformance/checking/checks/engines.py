"""The checks that run on request, on PyTorch's other distributed engines."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from conformance.checking.checks.ranks import DataParallel, Reduced, judge_reduction
from conformance.checking.trial import ProfileTrial, Records
from conformance.checking.variant import Tensors
from conformance.spec.formats import FP32, NumberFormat, dtype_name, format_of


@dataclass
class Sharded(Reduced):
    """fp32 master parameters, which the kernel gets in the cell's B dtype."""

    device: str
    compute_in: torch.dtype
    reduce_in: torch.dtype

    def describe(self) -> str:
        return f"under FSDP2 reducing in {dtype_name(self.reduce_in)}"

    def reduces_in(self, gradient: torch.dtype) -> NumberFormat:
        return format_of(self.reduce_in)

    def parallelise(self, model: nn.Module) -> Any:
        from torch.distributed import DeviceMesh, fsdp, group

        paths = {
            name: path for name, weight in self.state.items() for path, p in model.named_parameters() if p is weight
        }
        for parameter in model.parameters():
            parameter.data = parameter.data.float()
        policy = fsdp.MixedPrecisionPolicy(self.compute_in, self.reduce_in, cast_forward_inputs=False)
        mesh = DeviceMesh.from_group(group.WORLD, self.device)  # type: ignore[arg-type]
        fsdp.fully_shard(model, mesh=mesh, mp_policy=policy)
        self.state = {name: model.get_parameter(path) for name, path in paths.items()}
        # FSDP's own hook runs first, and swaps in the gathered parameters.
        model.register_forward_pre_hook(lambda *_: self.watch({n: model.get_parameter(at) for n, at in paths.items()}))
        return model

    def reduced(self, name: str) -> Tensor | None:
        # Not full_tensor(), which crashes on CUDA tensors over gloo.
        shards: list[Any] = [None] * torch.distributed.get_world_size()
        gradient: Any = self.state[name].grad
        torch.distributed.all_gather_object(shards, None if gradient is None else gradient.to_local().cpu())
        return None if any(shard is None for shard in shards) else torch.cat(shards)


@dataclass
class ScaledStep(DataParallel):
    """One optimiser step through GradScaler."""

    device: str
    overflow: bool

    def describe(self) -> str:
        return "under DDP with GradScaler"

    def backward(self, roots: Sequence[Tensor], upstream: Sequence[Tensor], leaves: Tensors) -> None:
        scaler, optimiser = torch.GradScaler(self.device, init_scale=1.0), torch.optim.SGD(self.state.values(), lr=0)
        self.steps: list[object] = []
        optimiser.register_step_post_hook(lambda *arguments: self.steps.append(arguments))
        overflows = self.overflow and torch.distributed.get_rank() == torch.distributed.get_world_size() - 1
        torch.autograd.backward(roots, [scaler.scale(each) * (torch.inf if overflows else 1) for each in upstream])
        scaler.step(optimiser)


def compressed(half: str, trial: ProfileTrial) -> Records | None:
    has_xccl = torch.distributed.is_xccl_available() and torch.xpu.is_available()
    if half == "bf16" and not (torch.distributed.is_nccl_available() or has_xccl):
        trial.skip("PyTorch refuses that hook without NCCL or XCCL")
        return None
    return judge_reduction(trial, DataParallel(compress=half))


def fsdp2(trial: ProfileTrial) -> Records:
    device, compute_in = trial.caller.device.kind, trial.problem.allowance.precision.weights.dtype
    variants = [Sharded(device, compute_in, each) for each in dict.fromkeys([compute_in, torch.float32])]
    return [record for variant in variants for record in judge_reduction(trial, variant)]


def grad_scaler(trial: ProfileTrial) -> Records | None:
    if trial.problem.named("parameter") and trial.problem.allowance.precision.weights != FP32:
        return None  # GradScaler is for fp32 parameters
    clean, overflowing = (ScaledStep(trial.caller.device.kind, overflow) for overflow in (False, True))
    records = judge_reduction(trial, clean)
    trial.run_variant(overflowing)
    if getattr(overflowing, "steps", None):
        likely = "backward turns inf and NaN into finite values, or a gradient bypasses the reduction"
        records.append(trial.failure("missed_overflow", overflowing, likely=likely))
    all_finite = all(trial.gather(all(each.isfinite().all() for each in trial.first.gradients.values())))
    if all_finite and not getattr(clean, "steps", None):
        records.append(trial.failure("skipped_step", clean))
    return records
