"""Liger-Kernel's Triton LayerNorm, RMSNorm and cross-entropy, with its own defaults."""

import importlib
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from liger_kernel.transformers.functional import liger_cross_entropy, liger_layer_norm, liger_rms_norm
from torch import Tensor

if triton.knobs.runtime.interpret:
    # The norms take rsqrt from libdevice, which the interpreter lacks.
    for name in ("layer_norm", "rms_norm"):
        vars(importlib.import_module(f"liger_kernel.ops.{name}"))["rsqrt"] = lambda x: tl.rsqrt(x)

cross_entropy = liger_cross_entropy


def layer_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor, bias: Tensor | None = None, eps: float = 1e-5
) -> Any:
    _require_one_dim(normalized_shape)
    return liger_layer_norm(input, weight, torch.zeros_like(weight) if bias is None else bias, eps)


def rms_norm(input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None, eps: float) -> Any:
    _require_one_dim(normalized_shape)
    return liger_rms_norm(input, weight, eps)


def _require_one_dim(normalized_shape: Sequence[int]) -> None:
    if len(normalized_shape) != 1:
        raise ValueError(f"Liger normalises the last dimension only, got {tuple(normalized_shape)}")
