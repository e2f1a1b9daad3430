"""The kernel on a side stream, and on tensors whose device is not the current one."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from conformance.checking.checks.rerun import rerun
from conformance.checking.trial import ProfileTrial, Records
from conformance.checking.variant import Forward, Tensors, Variant
from conformance.devices.accelerator import on_a_busy_stream, on_the_next_device


@dataclass
class Displaced(Variant):
    """Both passes run elsewhere, where their tensors get their values: work queued anywhere else is too early."""

    def elsewhere(self) -> AbstractContextManager[object]:
        raise NotImplementedError

    def prepare(self, model: nn.Module, inputs: Tensors, leaves: Tensors) -> Forward:
        def forward(tensors: Tensors) -> Any:
            # Lengths and labels are there from the start, since wrong ones could send a kernel out of bounds.
            late = {name: torch.zeros_like(tensor) for name, tensor in tensors.items() if tensor.is_floating_point()}
            with self.elsewhere():
                return model({name: late[name].copy_(t) if name in late else t for name, t in tensors.items()})

        return forward

    def backward(self, roots: Sequence[Tensor], upstream: Sequence[Tensor], leaves: Tensors) -> None:
        late = [torch.zeros_like(gradient) for gradient in upstream]
        with self.elsewhere():
            torch.autograd.backward(roots, list(map(Tensor.copy_, late, upstream)))


@dataclass
class OnSideStream(Displaced):
    def describe(self) -> str:
        return "on a side stream"

    def elsewhere(self) -> AbstractContextManager[object]:
        return on_a_busy_stream()


@dataclass
class OnOtherDevice(Displaced):
    def describe(self) -> str:
        return "while another device is current"

    def elsewhere(self) -> AbstractContextManager[object]:
        return on_the_next_device()


def side_stream(trial: ProfileTrial) -> Records | None:
    likely = "it launches on the default stream instead of the current one"
    return rerun(trial, OnSideStream(), likely) if trial.caller.device.has_side_stream else None


def other_device(trial: ProfileTrial) -> Records | None:
    likely = "it has no device guard, so it launches on the current device instead of its tensors'"
    return rerun(trial, OnOtherDevice(), likely) if trial.caller.device.has_neighbour else None
