"""gelu(gate) * up, with the tanh approximation."""

import torch


def reference(gate, up):
    return torch.nn.functional.gelu(gate, approximate="tanh") * up


def example(rows=3, width=40):
    return tuple(torch.randn(rows, width, requires_grad=True) for _ in range(2))
