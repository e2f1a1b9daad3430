"""Liger-Kernel's Triton kernels, with its own defaults. A matrix reaches the others through `functional` and `ops`."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
from liger_kernel import ops as ops
from liger_kernel.transformers import functional
from liger_kernel.transformers.experimental.embedding import LigerEmbedding
from torch import Tensor

from .liger_interpreter import fill_gaps

if triton.knobs.runtime.interpret:
    fill_gaps()

Embedding = LigerEmbedding
add_rms_norm = functional.liger_fused_add_rms_norm
cross_entropy = functional.liger_cross_entropy
kl_div = functional.liger_kl_div
linear_cross_entropy = functional.liger_fused_linear_cross_entropy
swiglu = functional.liger_swiglu


def layer_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor, bias: Tensor | None = None, eps: float = 1e-5
) -> Any:
    _require_one_dim(normalized_shape)
    return functional.liger_layer_norm(input, weight, torch.zeros_like(weight) if bias is None else bias, eps)


def rms_norm(input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None, eps: float) -> Any:
    _require_one_dim(normalized_shape)
    return functional.liger_rms_norm(input, weight, eps)


def group_norm(input: Tensor, num_groups: int, weight: Tensor, bias: Tensor, eps: float) -> Any:
    return functional.liger_group_norm(input, weight, bias, input.shape[1], num_groups, eps)


def softmax(input: Tensor, dim: int) -> Any:
    return functional.liger_softmax(input.movedim(dim, -1)).movedim(-1, dim)


def rope(input: Tensor, cos: Tensor, sin: Tensor) -> Any:
    """It rotates a query and a key in one call. The input is the query."""
    return functional.liger_rope(input, torch.zeros_like(input[:, :1]), cos[None], sin[None])[0]


def _require_one_dim(normalized_shape: Sequence[int]) -> None:
    if len(normalized_shape) != 1:
        raise ValueError(f"Liger normalises the last dimension only, got {tuple(normalized_shape)}")
