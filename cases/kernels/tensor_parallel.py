"""PyTorch's own tensor and context parallelism, on tensors that are already sharded."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, parallel


def cross_entropy(input: Tensor, target: Tensor, group: Any, label_smoothing: float = 0.0) -> Any:
    def losses(shard: Tensor) -> Any:
        logits = DTensor.from_local(shard, _mesh(group, shard.device.type), [Shard(1)])
        found: Any = F.cross_entropy(logits, target, reduction="none", label_smoothing=label_smoothing)
        return found.to_local()

    return _Within.apply(parallel.loss_parallel, losses, input)


def column_parallel_linear(input: Tensor, weight: Tensor, bias: Tensor | None, group: Any) -> Any:
    return _linear(parallel.ColwiseParallel, input, {"weight": weight, "bias": bias}, group)


def row_parallel_linear(input: Tensor, weight: Tensor, bias: Tensor | None, group: Any) -> Any:
    return _linear(parallel.RowwiseParallel, input, {"weight": weight, "bias": bias}, group)


def ring_attention(query: Tensor, key: Tensor, value: Tensor, group: Any, is_causal: bool = False) -> Any:
    from torch.distributed.tensor.experimental import _attention, context_parallel

    _attention._cp_options.enable_load_balance = False  # with it, a rank has two parts of the sequence

    def block() -> Any:
        whole = [query.new_zeros(query.shape[2] * group.size())]  # it takes the sequence's length from a buffer
        return context_parallel(_mesh(group, query.device.type), buffers=whole, buffer_seq_dims=[0])

    return _Within.apply(
        block, lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=is_causal), query, key, value
    )


@functools.cache
def _mesh(group: Any, device: str) -> DeviceMesh:
    return DeviceMesh.from_group(group, device)


@functools.cache
def _layer(style: Any, group: Any, device: str, bias: bool) -> nn.Module:
    """It lends its hooks and its parameters' placements to weights of any size."""
    layer = nn.Linear(group.size(), group.size(), bias, device)
    return parallel.parallelize_module(layer, _mesh(group, device), style(), src_data_rank=None)


def _linear(style: Any, input: Tensor, shards: dict[str, Any], group: Any) -> Any:
    layer: Any = _layer(style, group, input.device.type, shards["bias"] is not None)
    state: dict[str, Tensor] = {
        n: DTensor.from_local(shards[n], like.device_mesh, like.placements) for n, like in layer.named_parameters()
    }
    return torch.func.functional_call(layer, state, (input,)).clone()  # which waits for the collective


class _Within(torch.autograd.Function):
    """Runs both passes of `function` inside a block, as these blocks need."""

    @staticmethod
    def forward(ctx: Any, block: Callable[[], AbstractContextManager[Any]], function: Any, *tensors: Tensor) -> Any:
        ctx.block, ctx.leaves = block, [each.detach().requires_grad_() for each in tensors]
        # Or a checkpoint around it would recompute outside the block.
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach), block():
            ctx.result = function(*ctx.leaves)
        return ctx.result.detach().clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        with ctx.block():
            return None, None, *torch.autograd.grad(ctx.result, ctx.leaves, upstream, retain_graph=True)
