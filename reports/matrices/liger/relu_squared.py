"""The square of ReLU."""

import torch


def reference(input):
    return input.relu().square()


def example(rows=3, width=40):
    return (torch.randn(rows, width, requires_grad=True),)
