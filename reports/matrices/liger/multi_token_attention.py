"""Multi-token attention: a causal softmax, then a convolution that looks at no later query."""

import torch
import torch.nn.functional as F

kwargs = {"padding": 1}


def reference(scores, weight, bias, padding):
    future = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
    shares = F.pad(scores.masked_fill(future, -torch.inf).softmax(-1), (padding, padding, 2 * padding, 0))
    return F.conv2d(shares, weight, bias).masked_fill(future, 0)


def example(rows=4):
    tensors = torch.randn(1, 2, rows, rows), torch.randn(2, 2, 3, 3) / 4, torch.randn(2)
    return tuple(each.requires_grad_() for each in tensors)
