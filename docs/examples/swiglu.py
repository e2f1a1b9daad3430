"""SwiGLU, as a plain reference with an example."""

import torch


def reference(gate, up):
    return torch.nn.functional.silu(gate) * up


def example(rows=16, width=64):
    return torch.randn(2, rows, width, requires_grad=True).unbind()
