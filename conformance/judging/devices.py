"""What differs between devices."""

import importlib.util
import random

import numpy
import torch


class Device:
    """The CPU, and the base of the others."""

    def __init__(self, kind: str, rank: int) -> None:
        self.kind = kind
        self.rank = rank

    def absence(self, world_size: int) -> str | None:
        """Why cells of this world size cannot run here, if they cannot."""
        if world_size > 1 and not (torch.distributed.is_available() and torch.distributed.is_gloo_available()):
            return "this build of torch has no gloo"
        return None

    def activate(self) -> torch.device:
        return torch.device("cpu")

    def backend(self, world_size: int) -> str:
        return "gloo"

    def synchronize(self) -> None:
        """Wait for queued work, so that its errors are charged to the call that queued it."""

    def seed(self, seed: int) -> None:
        random.seed(seed)
        numpy.random.seed(seed)
        torch.manual_seed(seed)


class Accelerator(Device):
    """CUDA, and any other device that torch.accelerator knows."""

    def absence(self, world_size: int) -> str | None:
        current = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
        if current is None or current.type != self.kind:
            return f"no {self.kind} device is available"
        if world_size > 1 and self.kind != "cuda":
            return f"the suite has no process group for {self.kind}"
        return super().absence(world_size)

    def activate(self) -> torch.device:
        index = self.rank % torch.accelerator.device_count()
        torch.accelerator.set_device_index(index)
        return torch.device(self.kind, index)

    def backend(self, world_size: int) -> str:
        # NCCL refuses two ranks on one GPU.
        one_each = world_size <= torch.accelerator.device_count()
        return "nccl" if one_each and torch.distributed.is_nccl_available() else "gloo"

    def synchronize(self) -> None:
        torch.accelerator.synchronize()


class Xla(Device):
    def absence(self, world_size: int) -> str | None:
        if importlib.util.find_spec("torch_xla") is None:
            return "torch_xla is not installed"
        if world_size > 1:
            return "the suite has no process group for xla: gloo leaves XLA tensors unreduced"
        try:
            self.activate()
        except Exception as error:
            return f"torch_xla does not start: {error}"
        return None

    def activate(self) -> torch.device:
        return torch.device(importlib.import_module("torch_xla").device())

    def synchronize(self) -> None:
        importlib.import_module("torch_xla").sync(wait=True)

    def seed(self, seed: int) -> None:
        super().seed(seed)
        importlib.import_module("torch_xla").manual_seed(seed)


def device_named(kind: str, rank: int = 0) -> Device:
    return {"cpu": Device, "xla": Xla}.get(kind, Accelerator)(kind, rank)
