"""Llama 4's RoPE, which turns neighbours as complex numbers. The table holds each cosine beside its sine."""

import torch

fixed = ["table"]


def reference(query, key, table):
    cos, sin = table[:, None].unbind(-1)

    def turned(x):
        real, imaginary = x[..., ::2], x[..., 1::2]
        return torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], -1).flatten(-2).to(x.dtype)

    return turned(query), turned(key)


def example(rows=3, width=10):
    """`rows` counts the positions, and `width` the pairs."""
    angles = 6 * torch.rand(rows, width)
    query, key = (torch.randn(1, rows, heads, 2 * width, requires_grad=True) for heads in (2, 1))
    return query, key, torch.stack([angles.cos(), angles.sin()], -1)
