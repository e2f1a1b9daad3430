"""FlashAttention's rotary embedding. It is apart from flash.py because it needs Triton."""

from typing import Any

from flash_attn.layers.rotary import apply_rotary_emb
from torch import Tensor


def rope(input: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Any:
    """It puts the sequence before the heads, and its tables hold each angle once."""
    once = slice(None, None, 2) if interleaved else slice(cos.shape[-1] // 2)
    return apply_rotary_emb(input.transpose(1, 2), cos[:, once], sin[:, once], interleaved=interleaved).transpose(1, 2)
