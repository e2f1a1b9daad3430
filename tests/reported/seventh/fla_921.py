"""fla-org/flash-linear-attention#921: the backward of the fused bias and GELU gets a pair of gradients from its helper
and returns the whole pair for each input, so autograd raises.

Chosen: fp32 arithmetic inside both passes; the documented two-dimensional input is asserted.
"""

import math

import torch
import torch.nn.functional as F

C, CUBIC = math.sqrt(2 / math.pi), 0.044715


def reference(x, bias):
    return F.gelu(x + bias, approximate="tanh")


def _gradients(up, x, bias):
    z = x.float() + bias.float()
    t = torch.tanh(C * (z + CUBIC * z**3))
    bend = torch.where(t.abs() == 1, 0, z * (1 - t * t) * C * (1 + 3 * CUBIC * z * z))
    dz = up.float() * (1 + t + bend) / 2
    return dz.to(x.dtype), dz.sum(0).to(bias.dtype)


class _BiasGelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, bias, fixed):
        assert x.ndim == 2 and bias.shape == x.shape[1:]
        ctx.save_for_backward(x, bias)
        ctx.fixed = fixed
        z = x.float() + bias.float()
        return (z / 2 * (1 + torch.tanh(C * (z + CUBIC * z**3)))).to(x.dtype)

    @staticmethod
    def backward(ctx, up):
        pair = _gradients(up, *ctx.saved_tensors)
        return (*pair, None) if ctx.fixed else (pair, pair, None)


def bad(x, bias):
    return _BiasGelu.apply(x, bias, False)


def ok(x, bias):
    return _BiasGelu.apply(x, bias, True)


def example():
    torch.manual_seed(0)
    return torch.randn(32, 256, requires_grad=True), torch.randn(256, requires_grad=True)


def trigger():
    args = example()
    got, want = ok(*args), reference(*(a.double() for a in args))
    assert torch.allclose(got.double(), want, atol=1e-5)
    up = torch.randn_like(got)
    for a, b in zip(torch.autograd.grad(got, args, up), torch.autograd.grad(want, args, up)):
        assert torch.allclose(a, b, atol=1e-4)
    try:
        bad(*args).backward(up)
    except (TypeError, RuntimeError):
        return
    raise AssertionError("bad did not raise")
