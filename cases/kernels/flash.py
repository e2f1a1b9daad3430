"""FlashAttention-2, which puts the sequence before the heads."""

from typing import Any

from flash_attn import flash_attn_func, flash_attn_varlen_func
from torch import Tensor


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if query.shape[1] != key.shape[1] and not enable_gqa:  # it groups the heads whenever their counts differ
        raise ValueError(f"{query.shape[1]} query heads and {key.shape[1]} key heads need enable_gqa")
    queries, keys = query.shape[-2], key.shape[-2]
    if is_causal and queries > keys:
        raise ValueError(f"flash_attn cannot align a causal mask to the first key: {queries} queries, {keys} keys")
    if is_causal and queries < keys:
        # Its causal mask ends at the last key, and PyTorch's starts at the first. They agree on a square, and under
        # PyTorch's no query sees the keys beyond it.
        key, value = key[..., :queries, :], value[..., :queries, :]
    q, k, v = (tensor.transpose(1, 2) for tensor in (query, key, value))
    return flash_attn_func(q, k, v, softmax_scale=scale, causal=is_causal).transpose(1, 2)


def varlen_attention(
    query: Tensor, key: Tensor, value: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, is_causal: bool = False
) -> Any:
    longest = (int(starts.diff().max()) for starts in (cu_seqlens_q, cu_seqlens_k))
    return flash_attn_varlen_func(query, key, value, cu_seqlens_q, cu_seqlens_k, *longest, causal=is_causal)
