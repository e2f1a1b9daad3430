"""NVFP4 codes, with a scale in e4m3 for each block of 16."""

import torch
from _float4 import packed


def reference(input):
    blocks = input.float().unflatten(-1, (-1, 16))
    scales = (blocks.abs().amax(-1, keepdim=True) / 6).clamp(2**-6, 448).to(torch.float8_e4m3fn)
    return scales.squeeze(-1), packed(blocks / scales.float())


def example(rows=16, blocks=4):
    return (torch.randn(rows, 16 * blocks),)


def kernel(input):
    from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize

    scales, codes = nvfp4_quantize(input)
    return scales, codes.view(torch.float4_e2m1fn_x2)
