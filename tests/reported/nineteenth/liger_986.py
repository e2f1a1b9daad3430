"""linkedin/Liger-Kernel#986: the GeGLU backward kernel recomputed the activation in float32 and used it as it was,
while the forward pass, like PyTorch, rounds it to the input's type. In 16 bits the gradient of the up projection thus
differed from PyTorch's. The fix rounds the recomputed activation too.

Chosen: the elementwise op without the linear layers around it, where the difference is one rounding; the gradients go
to new tensors, not over the saved inputs.
"""

import math

import torch

from tests.reported.comparing import relative_error

ROOT, CUBIC = math.sqrt(2 / math.pi), 0.044715


def reference(a, b):
    return torch.nn.functional.gelu(a, approximate="tanh") * b


class _GeGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b, fixed):
        assert a.shape == b.shape and a.shape[-1] <= 65536
        ctx.save_for_backward(a, b)
        ctx.fixed, x = fixed, a.float()
        return (0.5 * x * (1 + torch.tanh(ROOT * (x + CUBIC * x**3)))).to(b.dtype) * b

    @staticmethod
    def backward(ctx, dc):
        a, b = ctx.saved_tensors
        x = a.float()
        t = torch.tanh(ROOT * (x + CUBIC * x**3))
        activation = 0.5 * x * (1 + t)
        if ctx.fixed:
            activation = activation.to(dc.dtype).float()
        slope = 0.5 * (1 + t) + 0.5 * x * (1 - t * t) * ROOT * (1 + 3 * CUBIC * x * x)
        return ((dc * b).float() * slope).to(a.dtype), (dc.float() * activation).to(b.dtype), None


def _kernel(a, b, fixed):
    return _GeGLU.apply(a, b, fixed)


def bad(a, b):
    return _kernel(a, b, False)


def ok(a, b):
    return _kernel(a, b, True)


def example():
    torch.manual_seed(0)
    return tuple(torch.randn(2, 16, 256).bfloat16().requires_grad_() for _ in range(2))


def _results(function):
    args = example()
    out = function(*args)
    return out, *torch.autograd.grad(out, args, torch.randn(out.shape).to(out.dtype))


def trigger():
    want = _results(reference)
    assert relative_error(_results(ok), want) < 1e-2
    assert (_results(ok)[2] != want[2]).float().mean() < 0.005
    assert (_results(bad)[2] != want[2]).float().mean() > 0.15
