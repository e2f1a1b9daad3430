"""Stock PyTorch, for the ops that it has no one function for: each as a model would write it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def rope(input: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    index, half = torch.arange(input.shape[-1], device=input.device), input.shape[-1] // 2
    partner = index ^ 1 if interleaved else index.roll(half)
    return input * cos + input[..., partner] * torch.where(partner > index, -sin, sin)


def add_rms_norm(input: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total = input + residual
    return F.rms_norm(total, weight.shape, weight, eps), total


def linear_cross_entropy(
    input: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None = None, **options: Any
) -> Tensor:
    logits = F.linear(input, weight, bias)
    return F.cross_entropy(logits.to(torch.promote_types(logits.dtype, torch.float32)), target, **options)


def grouped_linear(input: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    return torch.cat(list(map(F.linear, input.tensor_split(offsets[:-1].tolist()), weight.unbind())))


def varlen_attention(
    query: Tensor, key: Tensor, value: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, is_causal: bool = False
) -> Tensor:
    packs = zip((query, key, value), (cu_seqlens_q, cu_seqlens_k, cu_seqlens_k), strict=True)
    outputs = []
    for q, k, v in zip(*(pack.transpose(0, 1).split(starts.diff().tolist(), 1) for pack, starts in packs), strict=True):
        mask = q.new_ones(q.shape[1], k.shape[1], dtype=torch.bool).tril(k.shape[1] - q.shape[1]) if is_causal else None
        if q.numel():
            outputs.append(
                F.scaled_dot_product_attention(q[None], k[None], v[None], mask, enable_gqa=len(q) > len(k))[0]
            )
    return torch.cat(outputs, 1).transpose(0, 1)
