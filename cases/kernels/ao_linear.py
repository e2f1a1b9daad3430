"""torchao's narrow linear layers, in the modes that emulate them without a GPU."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchao.float8 import Float8LinearConfig
from torchao.float8.float8_linear import Float8Linear
from torchao.prototype.moe_training.mxfp8_linear import mx_mm
from torchao.prototype.mx_formats import config as mx
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
from torchao.quantization.quantize_.common import KernelPreference


def float8(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    empty = nn.Linear(weight.shape[1], len(weight), bias is not None, device="meta")
    layer = Float8Linear.from_float(empty, Float8LinearConfig(emulate=True))
    state: dict[str, Any] = {"weight": weight, "bias": bias}
    return torch.func.functional_call(layer, state, (input,))


def mxfp8(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    rows = input.flatten(0, -2)
    product = mx_mm.apply(
        _padded(rows, 32),
        _padded(weight, 32),
        *[torch.float8_e4m3fn] * 3,
        32,
        KernelPreference.EMULATED,
        mx.MXFP8Dim0CastKernelChoice.TORCH,
        mx.MXFP8Dim1CastKernelChoice.TORCH,
        mx.ScaleCalculationMode.RCEIL,
        False,  # the weight's gradient is a narrow product too
    )
    product = product[: len(rows), : len(weight)].reshape(*input.shape[:-1], len(weight))
    return product if bias is None else product + bias.to(product.dtype)


def nvfp4(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.linear(_through_nvfp4(input.flatten(0, -2)).view(input.shape), _through_nvfp4(weight), bias)


def _through_nvfp4(matrix: Tensor) -> Any:
    narrow = NVFP4Tensor.to_nvfp4(_padded(matrix, 16), per_tensor_scale=per_tensor_amax_to_scale(matrix.abs().max()))
    return narrow.dequantize(matrix.dtype)[: len(matrix), : matrix.shape[1]].contiguous()


def _padded(matrix: Tensor, block: int) -> Tensor:
    """Zeros up to whole blocks change no scale and no sum."""
    return F.pad(matrix, (0, -matrix.shape[1] % block, 0, -len(matrix) % block)).contiguous()
