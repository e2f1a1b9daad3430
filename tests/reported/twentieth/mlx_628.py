"""ml-explore/mlx#628: the gradient of a power with respect to its exponent was the output times the logarithm of the
base. At a base of zero that is zero times minus infinity, so it came out NaN where JAX and PyTorch give zero.

Chosen: operands of one shape; float32 arithmetic; the fixed twin takes the term as zero at a zero base with a
non-negative exponent; both twins give the base a zero gradient at a zero exponent. Rests on the report's text alone.
"""

import torch

from tests.reported.comparing import relative_error


def reference(base, exponent):
    return base**exponent


class _Power(torch.autograd.Function):
    @staticmethod
    def forward(ctx, base, exponent, fixed):
        assert base.shape == exponent.shape and base.dtype == exponent.dtype
        ctx.save_for_backward(base, exponent)
        ctx.fixed = fixed
        return (base.float() ** exponent.float()).to(base.dtype)

    @staticmethod
    def backward(ctx, dy):
        x, y = (t.float() for t in ctx.saved_tensors)
        by_base = torch.where(y == 0, 0, y * x ** (y - 1))
        by_exponent = x**y * x.log()
        if ctx.fixed:
            by_exponent = torch.where((x == 0) & (y >= 0), 0, by_exponent)
        return (dy * by_base).to(dy.dtype), (dy * by_exponent).to(dy.dtype), None


def _kernel(base, exponent, fixed):
    return _Power.apply(base, exponent, fixed)


def bad(base, exponent):
    return _kernel(base, exponent, False)


def ok(base, exponent):
    return _kernel(base, exponent, True)


def example():
    torch.manual_seed(0)
    return (torch.rand(8, 32) + 0.5).requires_grad_(), (torch.rand(8, 32) + 1).requires_grad_()


def _results(function, args):
    """The outputs and their gradients under seeded cotangents."""
    torch.manual_seed(1)
    outs = function(*args)
    outs = outs if isinstance(outs, tuple) else (outs,)
    leaves = [a for a in args if torch.is_tensor(a) and a.requires_grad]
    return *outs, *torch.autograd.grad(outs, leaves, [torch.randn(o.shape).to(o.dtype) for o in outs])


def trigger():
    assert relative_error(_results(ok, example()), _results(reference, example())) < 1e-5
    base, exponent = example()
    args = (base.detach() - 1).relu().requires_grad_(), exponent
    assert relative_error(_results(ok, args), _results(reference, args)) < 1e-5
    assert _results(bad, args)[2].isnan().any()
