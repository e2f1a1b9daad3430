"""NF4 codes, two in a byte with the first in its high half, and the largest magnitude of each block of 64."""

import torch

_NORMAL, _OUTERMOST = torch.distributions.Normal(0.0, 1.0), 0.9677083
# Quantiles of the normal distribution: seven below zero, and eight above it.
_BELOW, _ABOVE = (_NORMAL.icdf(torch.linspace(_OUTERMOST, 0.5, count)) for count in (8, 9))
NUMBERS = torch.cat([-_BELOW, _ABOVE[:-1].flip(0)]) / _ABOVE[0]


def reference(input):
    blocks = input.float().reshape(-1, 64)
    largest = blocks.abs().amax(-1, keepdim=True)
    codes = torch.bucketize((blocks / largest.clamp(min=1e-38)).contiguous(), (NUMBERS[1:] + NUMBERS[:-1]) / 2)
    return (codes[:, ::2] << 4 | codes[:, 1::2]).to(torch.uint8).view(-1, 1), largest[:, 0]


def example(rows=16, blocks=2):
    return (torch.randn(rows, 64 * blocks),)


def kernel(input):
    from bitsandbytes.functional import quantize_4bit

    codes, state = quantize_4bit(input, blocksize=64, quant_type="nf4")
    return codes, state.absmax
