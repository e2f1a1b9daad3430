"""Dynamic tanh, which takes the place of a norm."""

import torch


def reference(input, alpha, weight, bias):
    return weight * torch.tanh(alpha * input) + bias


def example(rows=3, width=40):
    tensors = torch.randn(rows, width), torch.tensor([0.5]), 1 + 0.5 * torch.randn(width), torch.randn(width)
    return tuple(each.requires_grad_() for each in tensors)
