"""The checks that run on request, on PyTorch's other distributed engines."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from conformance.checks.ranks import DataParallel, judge_reduction
from conformance.judging.trial import Finding, ProfileTrial
from conformance.oracle.precision import DTYPES, dtype_name


class Compressed(DataParallel):
    def __init__(self, half: str) -> None:
        super().__init__()
        self.hook, self.reduced_in = f"{half}_compress_hook", DTYPES[half]
        self.description, self.recipe = f"under DDP with {self.hook}", {"ddp": True, "hook": self.hook}

    def wrap(self, model: nn.Module) -> Any:
        from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

        wrapped = super().wrap(model)
        wrapped.register_comm_hook(None, getattr(default_hooks, self.hook))
        return wrapped


class Sharded(DataParallel):
    """fp32 master parameters, which the kernel gets in the cell's B dtype."""

    def __init__(self, device: str, compute_in: torch.dtype, reduced_in: torch.dtype) -> None:
        super().__init__()
        self.device, self.compute_in, self.reduced_in = device, compute_in, reduced_in
        self.description = f"under FSDP2 reducing in {dtype_name(reduced_in)}"
        self.recipe = {"ddp": True, "fsdp": str(reduced_in)}

    def wrap(self, model: nn.Module) -> Any:
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        paths = {id(parameter): path for path, parameter in model.named_parameters()}
        where = {name: paths[id(parameter)] for name, parameter in self.parameters.items()}
        for path, parameter in list(model.named_parameters()):
            owner, _, attribute = path.rpartition(".")
            master = nn.Parameter(parameter.detach().float(), parameter.requires_grad)
            setattr(model.get_submodule(owner), attribute, master)

        def current() -> dict[str, Tensor]:
            return {name: model.get_parameter(path) for name, path in where.items()}

        policy = MixedPrecisionPolicy(self.compute_in, self.reduced_in, cast_forward_inputs=False)
        everyone: Any = torch.distributed.group.WORLD
        fully_shard(model, mesh=DeviceMesh.from_group(everyone, self.device), mp_policy=policy)
        self.parameters = current()
        # FSDP's own hook runs first, and swaps in the gathered parameters.
        model.register_forward_pre_hook(lambda *_: self.watch(current()))
        return model

    def whole(self, gradient: Any) -> Any:
        # Not full_tensor(), which crashes on CUDA tensors over gloo.
        shards: list[Any] = [None] * torch.distributed.get_world_size()
        torch.distributed.all_gather_object(shards, gradient.to_local().cpu())
        return torch.cat(shards)


class ScaledStep(DataParallel):
    """One optimiser step through GradScaler."""

    def __init__(self, device: str, overflow: bool) -> None:
        super().__init__()
        self.device, self.overflow, self.stepped = device, overflow, False
        self.description = "under DDP with GradScaler"
        self.recipe = {"ddp": True, "overflow": overflow}

    def backward(self, roots: Sequence[Tensor], upstream: Sequence[Tensor], leaves: Mapping[str, Tensor]) -> None:
        scaler = torch.GradScaler(self.device, init_scale=1.0)
        optimiser = torch.optim.SGD(self.parameters.values(), lr=0)
        optimiser.register_step_post_hook(lambda *_: setattr(self, "stepped", True))
        last = torch.distributed.get_rank() == torch.distributed.get_world_size() - 1
        factor = torch.inf if self.overflow and last else 1.0
        super().backward(roots, [scaler.scale(gradient) * factor for gradient in upstream], leaves)
        scaler.step(optimiser)


def compressed(half: str, trial: ProfileTrial) -> list[Finding] | None:
    if half == "bf16" and not torch.distributed.is_nccl_available():
        trial.skipped.append("check bf16_compress (PyTorch refuses that hook in a build without NCCL)")
        return None
    return judge_reduction(trial, Compressed(half))


def fsdp2(trial: ProfileTrial) -> list[Finding]:
    compute_in = trial.problem.precision.b
    variants = [
        Sharded(trial.bench.device.kind, compute_in, each) for each in dict.fromkeys([compute_in, torch.float32])
    ]
    return [finding for variant in variants for finding in judge_reduction(trial, variant)]


def grad_scaler(trial: ProfileTrial) -> list[Finding] | None:
    if trial.problem.named("parameter") and trial.problem.precision.b != torch.float32:
        return None  # GradScaler is for fp32 parameters
    clean, overflowing = (ScaledStep(trial.bench.device.kind, overflow) for overflow in (False, True))
    trial.run_variant(clean)
    trial.run_variant(overflowing)
    findings: list[Finding] = []
    if overflowing.stepped:
        message = "the optimiser steps although the last rank's upstream gradient is inf"
        likely = "backward turns inf and NaN into finite values, or a gradient bypasses the reduction"
        findings.append(trial.failure(message, None, likely, look_at="step", **overflowing.recipe))
    all_finite = all(trial.gather(all(each.isfinite().all() for each in trial.first.gradients.values())))
    if all_finite and not clean.stepped:
        findings.append(trial.failure("the step is skipped although nothing overflows", look_at="step", **clean.recipe))
    return findings
