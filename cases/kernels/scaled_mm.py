"""torch._scaled_mm, which has no backward, on e4m3 operands with a scale for each row."""

import torch
from torch import Tensor


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    (rows, row_scales), (columns, column_scales) = _scaled(input.flatten(0, -2)), _scaled(weight)
    bias = None if bias is None else bias.to(input.dtype).contiguous()
    product = torch._scaled_mm(rows, columns.T, row_scales, column_scales.T, bias, out_dtype=input.dtype)
    return product.view(*input.shape[:-1], len(weight))


def _scaled(matrix: Tensor) -> tuple[Tensor, Tensor]:
    wide = matrix.float().contiguous()
    scales = (wide.abs().amax(1, keepdim=True) / torch.finfo(torch.float8_e4m3fn).max).clamp(min=1e-30)
    return (wide / scales).to(torch.float8_e4m3fn), scales
