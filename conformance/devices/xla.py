"""XLA. One process drives all the devices of a world size, through SPMD: gloo leaves XLA tensors unreduced."""

import functools
import importlib
import importlib.util
import os
from typing import Any

import torch
from torch import Tensor

from conformance.devices.base import Device


class Xla(Device):
    def absence(self, world_size: int) -> str | None:
        if importlib.util.find_spec("torch_xla") is None:
            return "torch_xla is not installed; pip install torch_xla, in the version of your torch"
        try:
            self.activate()
            count = self._module("runtime").global_runtime_device_count()
        except Exception as error:
            return f"torch_xla does not start: {error}"
        if world_size not in (1, count) and not self._on_cpu:
            return f"SPMD takes all of the {count} xla devices, and cannot take {world_size}"
        return None

    def most_processes(self) -> int | None:
        return None if self._on_cpu else 1  # a TPU belongs to one process

    def activate(self) -> torch.device:
        return self._device

    def distribute(self, tensor: Tensor) -> None:
        if 1 < self.seat.world_size <= (len(tensor) if tensor.dim() else 0):
            self._module("distributed.spmd").mark_sharding(tensor, self._mesh, ("data", *[None] * (tensor.dim() - 1)))

    def synchronize(self) -> None:
        self._module().sync(wait=True)

    def notes(self) -> list[str]:
        notes = [f"XLA's {self._module('runtime').device_type()} runtime"]
        if self.seat.world_size > 1:
            notes.append(f"SPMD, with the inputs split over {self.seat.world_size} devices along their first dimension")
        return notes

    def take_fallbacks(self) -> list[str]:
        metrics = self._module("debug.metrics")
        fallbacks = sorted(set(metrics.executed_fallback_ops()) - {"aten::_local_scalar_dense"})  # that is .item()
        metrics.clear_all()
        return fallbacks

    @functools.cached_property
    def _device(self) -> torch.device:
        if self.seat.world_size > 1:
            os.environ["CPU_NUM_DEVICES"] = str(self.seat.world_size)
            self._module("runtime").use_spmd()
        # Autograd counts the devices once, at the first backward pass, and finds none until the runtime has started.
        self._module("runtime").global_runtime_device_count()
        return torch.device(self._module().device())

    @functools.cached_property
    def _mesh(self) -> Any:
        return self._module("distributed.spmd").Mesh(range(self.seat.world_size), (self.seat.world_size,), ("data",))

    @property
    def _on_cpu(self) -> bool:
        return bool(self._module("runtime").device_type() == "CPU")

    @staticmethod
    def _module(name: str = "") -> Any:
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")  # its warnings would bury a crash's last words
        # Only in the workers of this device, since importing it patches torch.
        return importlib.import_module(f"torch_xla.{name}".rstrip("."))
