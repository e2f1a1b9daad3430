"""Giving each rank its shard of one whole problem, and putting the ranks' results together again."""

import contextlib
import os
import socket
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from unittest import mock

import torch
from torch import Tensor

from conformance.checking.link import Link
from conformance.devices.base import Device
from conformance.oracle.problem import Problem
from conformance.oracle.reference import Outline


@dataclass(frozen=True)
class Sharding:
    """For an op without shards, it changes nothing."""

    dims: Mapping[str, int]  # by the name of an operand or a result
    rank: int
    link: Link

    def shard(self, name: str, whole: Tensor) -> Tensor:
        if name not in self.dims:
            return whole
        return whole.tensor_split(self.link.world_size, self.dims[name])[self.rank].contiguous()

    def problem(self, whole: Problem) -> Problem:
        return whole.with_values({n: self.shard(n, t) for n, t in whole.tensors.items()}) if self.dims else whole

    def outlines(self, whole: Mapping[str, Outline]) -> Mapping[str, Outline]:
        return {
            name: replace(each, shape=self.shard(name, torch.empty(each.shape, device="meta")).shape)
            if name in self.dims
            else each
            for name, each in whole.items()
        }

    def joined(self, own: Mapping[str, Tensor], operands: Mapping[str, Tensor] | None = None) -> dict[str, Tensor]:
        """Every rank must call it. Where one has no gradient for its shard of the `operands`, that counts as zero."""
        if not self.dims:
            return dict(own)
        shards = self.link.gather({name: own[name] for name in self.dims if name in own})
        joined = dict(own)
        for name in dict.fromkeys(name for each in shards for name in each):
            expected = operands[name].tensor_split(len(shards), self.dims[name]) if operands else ()
            parts = [
                each[name] if name in each else torch.zeros_like(expected[rank]) for rank, each in enumerate(shards)
            ]
            joined[name] = torch.cat(parts, self.dims[name])
        return joined


def on_loopback() -> dict[str, str]:
    """The variables that keep a process group on this machine."""
    loopback = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
    return {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}


@contextlib.contextmanager
def some_group(device: Device) -> Iterator[None]:
    """A lone rank gets a process group of its own, for as long as its kernel needs one."""
    with contextlib.ExitStack() as undo:
        if not torch.distributed.is_initialized():
            undo.enter_context(mock.patch.dict(os.environ, on_loopback()))
            store = torch.distributed.HashStore()
            torch.distributed.init_process_group(device.backend(), store=store, rank=0, world_size=1)
            undo.callback(torch.distributed.destroy_process_group)
        yield
