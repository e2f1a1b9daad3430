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


def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
) -> Tensor:
    key, value = (
        (cache if scale is None else (cache.float() * scale).to(query.dtype))[block_table].flatten(1, 2).transpose(1, 2)
        for cache, scale in ((key_cache, key_scale), (value_cache, value_scale))
    )
    is_used = torch.arange(key.shape[2], device=query.device) < lengths[:, None, None, None]
    return F.scaled_dot_product_attention(query.unflatten(1, (key.shape[1], -1)), key, value, is_used).flatten(1, 2)


def quantize(input: Tensor, format: str, block: int | None = None) -> tuple[Tensor, Tensor]:
    width, limit = input.shape[-1], 127 if format == "int8" else 448
    block = 32 if format == "mx" else block or width
    blocks = F.pad(input.float(), (0, -width % block)).unflatten(-1, (-1, block))
    largest = blocks.abs().amax(-1, keepdim=True)
    if format == "mx":
        scales = (largest.log2().floor() - 8).clamp(-127, 127).exp2().to(torch.float8_e8m0fnu)
    else:
        scales = (largest / limit).clamp(min=1e-12)
    values = (blocks / scales.float()).clamp(-limit, limit).flatten(-2)[:, :width]
    return values.round().to(torch.int8) if format == "int8" else values.to(torch.float8_e4m3fn), scales.squeeze(-1)


def quantized_linear(input: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor | None = None) -> Tensor:
    if zeros is not None:
        codes = torch.stack([codes & 15, codes >> 4], -1).reshape(*zeros.shape, -1) - zeros[..., None]
    return F.linear(input, (codes.reshape(*scales.shape, -1) * scales[..., None]).flatten(1))


def top_k_routing(logits: Tensor, k: int, renormalize: bool, scoring: str = "softmax") -> tuple[Tensor, Tensor]:
    weights, ids = (logits.float().sigmoid() if scoring == "sigmoid" else logits.float().softmax(-1)).topk(k)
    return weights / weights.sum(-1, keepdim=True) if renormalize else weights, ids
