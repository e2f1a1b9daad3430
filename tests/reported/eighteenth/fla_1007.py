"""fla-org/flash-linear-attention#1007: the backward pass of the bounded KDA gate returned NaN once A_log grew very
large. The sigmoid is then saturated and its slope is zero, while exp(A_log) has overflowed, and the gradient is their
product.

Chosen: A_log of 100 for the report's input; the fixed version caps the rate at the largest float32; the reference works
in float64, since in float32 it overflows in the same way. The masking of spare lanes in the same change is left out.
Not from the text alone: the gate's formula was taken from the kernel's source.
"""

import torch

from tests.reported.comparing import relative_error

BLOCK_T = 32
kwargs = {"lower_bound": -5.0}


def reference(g, a_log, dt_bias, lower_bound):
    inner = a_log.double().exp()[:, None] * (g.double() + dt_bias.double())
    return (lower_bound * inner.sigmoid()).float()


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, g, a_log, dt_bias, lower_bound, fixed):
        assert g.dim() == 4 and a_log.shape == g.shape[2:3] and dt_bias.shape == g.shape[2:]
        rate = a_log.float().exp()[:, None]
        if fixed:
            rate = rate.clamp(max=torch.finfo(torch.float32).max)
        ctx.save_for_backward(g, a_log, dt_bias, rate)
        ctx.lower_bound = lower_bound
        return lower_bound * torch.sigmoid(rate * (g.float() + dt_bias.float()))

    @staticmethod
    def backward(ctx, dy):
        g, a_log, dt_bias, rate = ctx.saved_tensors
        rows, dy = g.flatten(0, 1), dy.flatten(0, 1)
        dg, da = torch.empty(rows.shape), torch.zeros(a_log.shape)
        for start in range(0, len(rows), BLOCK_T):
            tile = slice(start, start + BLOCK_T)
            x = rows[tile].float() + dt_bias.float()
            slope = torch.sigmoid(rate * x) * torch.sigmoid(-rate * x)
            dg[tile] = dy[tile] * (ctx.lower_bound * slope) * rate
            da += (dg[tile] * x).sum((0, 2))
        return dg.view(g.shape).to(g.dtype), da.to(a_log.dtype), dg.sum(0).to(dt_bias.dtype), None, None


def bad(g, a_log, dt_bias, lower_bound):
    return _Gate.apply(g, a_log, dt_bias, lower_bound, False)


def ok(g, a_log, dt_bias, lower_bound):
    return _Gate.apply(g, a_log, dt_bias, lower_bound, True)


def example():
    torch.manual_seed(0)
    g, a_log, dt_bias = torch.randn(2, 32, 4, 64).bfloat16(), torch.empty(4).uniform_(1, 16).log(), torch.randn(4, 64)
    return g.requires_grad_(), a_log.requires_grad_(), dt_bias.requires_grad_()


def _with_grads(fn, args, **options):
    args = [a.detach().clone().requires_grad_(a.requires_grad) for a in args]
    out = fn(*args, **options)
    upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(7)).to(out.dtype)
    return (out, *torch.autograd.grad(out, [a for a in args if a.requires_grad], upstream))


def trigger():
    args = example()
    assert relative_error(_with_grads(ok, args, **kwargs), _with_grads(reference, args, **kwargs)) < 1e-2
    args[1].detach()[0] = 100.0
    assert relative_error(_with_grads(ok, args, **kwargs), _with_grads(reference, args, **kwargs)) < 1e-2
    out, *grads = _with_grads(bad, args, **kwargs)
    assert out.isfinite().all() and all(grad.isnan().any() for grad in grads)
