"""torchao's quantisers, as kernels of `quantize`."""

import torch
from torchao.prototype.mx_formats.mx_tensor import to_mx
from torchao.quantization import Float8Tensor, PerRow


def mx(input, format):
    scales, codes = to_mx(input, torch.float8_e4m3fn, 32)
    return codes, scales


def float8(input, format):
    narrow = Float8Tensor.from_hp(input, granularity=PerRow())
    return narrow.qdata, narrow.scale
