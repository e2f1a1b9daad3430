"""RoPE's tables of cosines and sines, for positions from 0 and from 4,000. The input gives only their dtype."""

import torch

HEAD_SIZE = 32
fixed = ["positions"]


def reference(input, positions):
    steps = torch.arange(0, HEAD_SIZE, 2, dtype=torch.promote_types(input.dtype, torch.float32))
    angles = (positions[..., None] * 10000 ** (-steps / HEAD_SIZE)).repeat(1, 1, 2)
    return angles.cos().to(input.dtype), angles.sin().to(input.dtype)


def example(length=16):
    return torch.randn(2, length, 8), torch.tensor([[0], [4000]]) + torch.arange(length)
