"""Attention residuals: each token mixes the outputs of earlier blocks, by a softmax over the blocks."""

import torch


def reference(blocks, query, weight):
    wide = blocks.to(torch.promote_types(blocks.dtype, torch.float32))
    keys = (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)).to(weight.dtype) * weight
    shares = (keys.to(wide.dtype) * query).sum(-1, keepdim=True).softmax(0)
    return (shares * wide).sum(0).to(blocks.dtype)


def example(rows=2, width=40):
    tensors = torch.randn(3, rows, width), torch.randn(width) / width**0.5, 1 + 0.5 * torch.randn(width)
    return tuple(each.requires_grad_() for each in tensors)
