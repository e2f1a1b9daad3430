"""Sparsemax: the nearest point to each row on the simplex of probabilities."""

import torch


def reference(input):
    wide = input.to(torch.promote_types(input.dtype, torch.float32))
    scores = wide - wide.detach().amax(-1, keepdim=True)
    ranked = scores.detach().sort(descending=True).values
    threshold = ((ranked.cumsum(-1) - 1) / torch.arange(1, input.shape[-1] + 1)).amax(-1, keepdim=True)
    kept = scores > threshold
    excess = (scores.where(kept, 0).sum(-1, keepdim=True) - 1) / kept.sum(-1, keepdim=True)
    return (scores - excess).where(kept, 0).to(input.dtype)


def example(rows=3, width=40):
    return (torch.randn(rows, width, requires_grad=True),)
