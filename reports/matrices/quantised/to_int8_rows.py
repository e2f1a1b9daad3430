"""int8 codes, and the largest magnitude of each row."""

import torch


def reference(input):
    largest = input.float().abs().amax(-1, keepdim=True)
    return (input.float() * 127 / largest.clamp(min=1e-30)).round().to(torch.int8), largest[:, 0]


def example(rows=16, width=128):
    return (torch.randn(rows, width),)


def kernel(input):
    from bitsandbytes.functional import int8_vectorwise_quant

    return int8_vectorwise_quant(input)[:2]
