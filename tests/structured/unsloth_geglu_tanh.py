"""unsloth's approximate GEGLU, which rounds the activation before the product and recomputes it in the backward
pass.
"""

import torch
import torch.nn.functional as F

S = 0.7978845608028654


def reference(gate, up):
    return F.gelu(gate, approximate="tanh") * up


class Geglu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gate, up):
        ctx.save_for_backward(gate, up)
        e = gate.float()
        return (0.5 * e * (1 + torch.tanh(S * e * (1 + 0.044715 * e * e)))).to(up.dtype) * up

    @staticmethod
    def backward(ctx, grad):
        gate, up = ctx.saved_tensors
        e = gate.float()
        a = S * e
        b = a * 0.044715 * e * e
        t = 1 + torch.tanh(a + b)
        bend = 0.5 * t * (2 - t)
        slope = 0.5 * t + torch.where(bend == 0, 0, bend * (a + 3 * b))
        return ((grad * up).float() * slope).to(gate.dtype), grad * (0.5 * t * e).to(up.dtype)


def ok(gate, up):
    assert gate.dim() == 3 and gate.shape == up.shape and gate.dtype == up.dtype
    return Geglu.apply(gate.contiguous(), up.contiguous())


def example():
    torch.manual_seed(0)
    return tuple(torch.randn(2, 16, 256).bfloat16().requires_grad_() for _ in range(2))
