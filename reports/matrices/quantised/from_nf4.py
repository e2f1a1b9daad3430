"""The values that NF4 codes stand for."""

import to_nf4
import torch


def reference(codes, largest):
    numbers = to_nf4.NUMBERS[torch.cat([codes >> 4, codes & 15], -1).long()]
    return (numbers.view(-1, 64) * largest[:, None]).to(largest.dtype)


def example(blocks=16):
    return to_nf4.reference(torch.randn(blocks, 64))


def kernel(codes, largest):
    from bitsandbytes.functional import QuantState, dequantize_4bit

    shape = torch.Size([len(largest), 64])
    return dequantize_4bit(
        codes, QuantState(largest.float(), shape, blocksize=64, quant_type="nf4", dtype=largest.dtype)
    )
