"""The total variation distance of two sets of probabilities, as a mean over all elements."""

import torch


def reference(student, teacher):
    return (student - teacher).abs().mean(dtype=torch.promote_types(student.dtype, torch.float32)) / 2


def example(rows=3, width=40):
    return torch.randn(rows, width).softmax(-1).requires_grad_(), torch.randn(rows, width).softmax(-1)
