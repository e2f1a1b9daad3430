"""The kernel on a side stream, and on tensors whose device is not the current one."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from conformance.checks.rerun import rerun
from conformance.devices.cpu import Elsewhere
from conformance.judging.subject import Subject
from conformance.judging.trial import Finding, ProfileTrial
from conformance.judging.variant import Forward, Variant


class Displaced(Variant):
    """Both passes run `elsewhere`, where their tensors get their values: work queued anywhere else is too early."""

    def __init__(self, name: str, description: str, elsewhere: Elsewhere) -> None:
        self.description, self.recipe, self.elsewhere = description, {name: True}, elsewhere

    def prepare(self, subject: Subject, inputs: Mapping[str, Tensor]) -> Forward:
        def forward(tensors: Mapping[str, Tensor]) -> Any:
            # Lengths and labels are there from the start, since wrong ones could send a kernel out of bounds.
            late = {name: torch.zeros_like(tensor) for name, tensor in tensors.items() if tensor.is_floating_point()}
            with self.elsewhere():
                return subject({name: late[name].copy_(t) if name in late else t for name, t in tensors.items()})

        return forward

    def backward(self, roots: Sequence[Tensor], upstream: Sequence[Tensor], leaves: Mapping[str, Tensor]) -> None:
        late = [torch.zeros_like(gradient) for gradient in upstream]
        with self.elsewhere():
            super().backward(roots, list(map(Tensor.copy_, late, upstream)), leaves)


def side_stream(trial: ProfileTrial) -> list[Finding] | None:
    if (stream := trial.bench.device.side_stream()) is None:
        return None
    likely = "it launches on the default stream instead of the current one"
    return rerun(trial, Displaced("side_stream", "on a side stream", stream), likely)


def other_device(trial: ProfileTrial) -> list[Finding] | None:
    if (device := trial.bench.device.other_device()) is None:
        return None
    likely = "it has no device guard, so it launches on the current device instead of its tensors'"
    return rerun(trial, Displaced("other_device", "while another device is current", device), likely)
