"""Mamba-2's gated RMSNorm: x times SiLU(z), normalised in groups, with partial weight gradients per block of rows."""

import torch
import torch.nn.functional as F

kwargs = {"group_size": 64, "eps": 1e-5}


def reference(x, z, weight, group_size, eps=1e-5):
    h = (x.float() * F.silu(z.float())).unflatten(-1, (-1, group_size))
    h = h / torch.sqrt(h.square().mean(-1, keepdim=True) + eps)
    return (h.flatten(-2) * weight.float()).to(x.dtype)


class GatedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, z, weight, size, eps):
        zf = z.float()
        h = (x.float() * (zf * zf.sigmoid())).reshape(-1, x.shape[-1] // size, size)
        rstd = 1 / torch.sqrt((h * h).sum(-1, keepdim=True) / size + eps)
        ctx.save_for_backward(x, z, weight, rstd)
        return ((h * rstd).reshape(x.shape) * weight.float()).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        x, z, weight, rstd = ctx.saved_tensors
        xf, zf, dy = (t.float().reshape(*rstd.shape[:2], -1) for t in (x, z, grad))
        sig = zf.sigmoid()
        hat = xf * (zf * sig) * rstd
        wdy = dy * weight.float().reshape(rstd.shape[1], -1)
        dh = (wdy - hat * (hat * wdy).mean(-1, keepdim=True)) * rstd
        dw = torch.stack([part.sum(0) for part in (dy * hat).split(16)]).sum(0)
        dx, dz = dh * (zf * sig), dh * xf * sig * (1 + zf * (1 - sig))
        return (
            dx.reshape(x.shape).to(x.dtype),
            dz.reshape(z.shape).to(z.dtype),
            dw.flatten().to(weight.dtype),
            None,
            None,
        )


def ok(x, z, weight, group_size, eps=1e-5):
    assert x.shape == z.shape and weight.shape == x.shape[-1:] and x.shape[-1] % group_size == 0
    assert group_size * x.element_size() <= 65536
    return GatedNorm.apply(x.contiguous(), z.contiguous(), weight.contiguous(), group_size, eps)


def example():
    torch.manual_seed(0)
    return tuple(torch.randn(s).bfloat16().requires_grad_() for s in [(2, 32, 256), (2, 32, 256), (256,)])
