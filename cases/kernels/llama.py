"""The layers of Llama in transformers, which many of its other models repeat."""

import importlib
from types import SimpleNamespace
from typing import Any

from torch import Tensor

# Imported by name, so that mypy does not read all of transformers.
modeling = importlib.import_module("transformers.models.llama.modeling_llama")
masking = importlib.import_module("transformers.masking_utils")

RMSNorm = modeling.LlamaRMSNorm


def rope(input: Tensor, cos: Tensor, sin: Tensor) -> Any:
    """It rotates a query and a key in one call. The input is both, and the query is returned."""
    return modeling.apply_rotary_pos_emb(input, input, cos[None], sin[None])[0]


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    batch, heads, queries, size = query.shape
    layout = {"batch_size": batch, "q_length": queries, "kv_length": key.shape[2], "device": query.device}
    if is_causal:
        attn_mask = masking.eager_mask(**layout, dtype=query.dtype)
    elif (seen := attn_mask) is not None and not seen.is_floating_point():
        attn_mask = masking.eager_mask(**layout, dtype=query.dtype, mask_function=lambda b, _, q, k: seen[b, 0, q, k])
    layer = SimpleNamespace(num_key_value_groups=heads // key.shape[1] if enable_gqa else 1, training=True)
    return modeling.eager_attention_forward(layer, query, key, value, attn_mask, scale or size**-0.5)[0].transpose(1, 2)
