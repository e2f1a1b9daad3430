"""MXFP4 codes, with a power of two for each block of 32."""

import torch
from _float4 import packed


def reference(input):
    blocks = input.float().unflatten(-1, (-1, 32))
    exponent = (blocks.abs().amax(-1, keepdim=True).log2().floor() - 2).clamp(-127, 127)
    return (exponent + 127).to(torch.uint8).view(torch.float8_e8m0fnu).squeeze(-1), packed(blocks / 2**exponent)


def example(rows=16, blocks=4):
    return (torch.randn(rows, 32 * blocks),)


def kernel(input):
    from torchao.prototype.mx_formats.mx_tensor import to_mx

    scales, codes = to_mx(input, torch.float4_e2m1fn_x2, 32)
    return scales, codes.view(torch.float4_e2m1fn_x2)
