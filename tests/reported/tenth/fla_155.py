"""fla-org/flash-linear-attention#155: at the end of the gated LayerNorm's backward, the line that should restore the
shape of the gate's gradient assigns it to the input's gradient. The input gets the gate's gradient, and the gate's
stays flattened, which autograd accepts only where the shapes allow it.

Chosen: fp32; one group; the gate is required, and comes after the norm.
"""

import torch
import torch.nn.functional as F

from tests.reported.comparing import gradients_agree


def reference(x, weight, bias, z, eps=1e-6):
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps) * F.silu(z)


def _normalise(x, eps):
    centred = x - x.mean(-1, keepdim=True)
    rstd = (centred.square().mean(-1, keepdim=True) + eps).rsqrt()
    return centred * rstd, rstd


class _GatedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias, z, eps, fixed):
        ctx.save_for_backward(x, weight, bias, z)
        ctx.eps, ctx.fixed = eps, fixed
        return ((_normalise(x.float(), eps)[0] * weight.float() + bias.float()) * F.silu(z.float())).to(x.dtype)

    @staticmethod
    def backward(ctx, dy):
        shape = dy.shape
        x, weight, bias, z, dy = (a.float().reshape(-1, shape[-1]) for a in (*ctx.saved_tensors, dy))
        unit, rstd = _normalise(x, ctx.eps)
        dz = dy * (unit * weight + bias) * z.sigmoid() * (1 + z * (-z).sigmoid())
        dnorm = dy * F.silu(z)
        dunit = dnorm * weight
        dx = rstd * (dunit - dunit.mean(-1, keepdim=True) - unit * (dunit * unit).mean(-1, keepdim=True))
        dx = dx.reshape(shape)
        if ctx.fixed:
            dz = dz.reshape(shape)
        else:
            dx = dz.reshape(shape)
        return dx, (dnorm * unit).sum(0), dnorm.sum(0), dz, None, None


def _kernel(x, weight, bias, z, eps, fixed):
    assert x.shape == z.shape and weight.shape == bias.shape == x.shape[-1:] and x.shape[-1] > 0 and eps > 0
    return _GatedNorm.apply(x, weight, bias, z, eps, fixed)


def bad(x, weight, bias, z, eps=1e-6):
    return _kernel(x, weight, bias, z, eps, fixed=False)


def ok(x, weight, bias, z, eps=1e-6):
    return _kernel(x, weight, bias, z, eps, fixed=True)


def example():
    torch.manual_seed(0)
    return tuple(torch.randn(shape, requires_grad=True) for shape in ((2, 16, 64), (64,), (64,), (2, 16, 64)))


def trigger():
    assert gradients_agree(reference, ok, example(), 1e-4)
    args = tuple(torch.randn(shape, requires_grad=True) for shape in ((8, 64), (64,), (64,), (8, 64)))
    assert gradients_agree(reference, ok, args, 1e-4)
    assert not gradients_agree(reference, bad, args, 1e-4)
