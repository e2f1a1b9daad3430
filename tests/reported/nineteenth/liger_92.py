"""linkedin/Liger-Kernel#92: the RMSNorm kernels worked in the input's own type, forward and backward, whereas the Llama
reference normalises in float32. The fix converts where the reference does.

Chosen: the Llama casting mode with no offset; a 16-bit sum is accumulated in float32 and rounded once, and only for
float16; the faulty twin also caches the inverse root in the input's type; the gradient goes to a new tensor; the
trigger is float16 input whose sum of squares overflows.
"""

import torch

from tests.reported.comparing import relative_error


def reference(x, weight, eps=1e-6):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype)


def _row_sum(x):
    return x.sum(-1, keepdim=True, dtype=torch.float32).to(x.dtype if x.dtype == torch.float16 else torch.float32)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, eps, fixed):
        assert weight.shape == x.shape[-1:] and x.shape[-1] <= 65536
        row = x.float() if fixed else x
        inverse = torch.rsqrt(_row_sum(row * row).float() / x.shape[-1] + eps)
        ctx.save_for_backward(x, weight, inverse.to(row.dtype))
        ctx.fixed, normed = fixed, row * inverse
        return ((normed.to(x.dtype) if fixed else normed) * weight).to(x.dtype)

    @staticmethod
    def backward(ctx, dy):
        x, weight, inverse = ctx.saved_tensors
        row, weighted = (x.float(), (dy * weight).float()) if ctx.fixed else (x, dy * weight)
        dx = inverse * (weighted - inverse * inverse / x.shape[-1] * _row_sum(weighted * row) * row)
        dw = (dy * (row * inverse).to(x.dtype)).reshape(-1, x.shape[-1]).sum(0)
        return dx.to(x.dtype), dw.to(weight.dtype), None, None


def _kernel(x, weight, eps, fixed):
    return _RMSNorm.apply(x, weight, eps, fixed)


def bad(x, weight, eps=1e-6):
    return _kernel(x, weight, eps, False)


def ok(x, weight, eps=1e-6):
    return _kernel(x, weight, eps, True)


def example():
    torch.manual_seed(0)
    return torch.randn(2, 16, 512).bfloat16().requires_grad_(), torch.ones(512).bfloat16().requires_grad_()


def _results(function, args):
    torch.manual_seed(1)
    out = function(*args)
    return out, *torch.autograd.grad(out, args, torch.randn(out.shape).to(out.dtype))


def trigger():
    assert relative_error(_results(ok, example()), _results(reference, example())) < 1e-2
    x, weight = example()
    args = (x.detach() * 20).half().requires_grad_(), weight.detach().half().requires_grad_()
    assert relative_error(_results(ok, args), _results(reference, args)) < 2e-3
    assert relative_error(_results(bad, args), _results(reference, args)) > 0.5
