"""Llama's MLP: three linear layers around SwiGLU."""

import torch
from torch import nn

WIDTH, HIDDEN = 64, 176


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_proj, self.up_proj = (nn.Linear(WIDTH, HIDDEN, bias=False) for _ in range(2))
        self.down_proj = nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, input):
        return self.down_proj(nn.functional.silu(self.gate_proj(input)) * self.up_proj(input))


reference = Reference()


def example(rows=16):
    return (torch.randn(2, rows, WIDTH, requires_grad=True),)
