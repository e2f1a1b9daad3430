"""linkedin/Liger-Kernel#582: layer norm subtracts the mean from the whole power-of-two block, so each padding
lane adds mean**2 to the variance.

Chosen: all arithmetic in fp32; the PR's other change, to the dtype of the backward, is left out.
"""

import torch
import torch.nn.functional as F


def reference(x, weight, bias, eps=1e-6):
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps)


class _LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias, eps, fixed):
        n = x.shape[-1]
        assert 0 < n <= 65536 and weight.shape == bias.shape == (n,)
        block = 1 << (n - 1).bit_length()
        row = F.pad(x.reshape(-1, n).to(torch.promote_types(x.dtype, torch.float32)), (0, block - n))
        mean = row.sum(1, keepdim=True) / n
        centred = row - mean
        if fixed:
            centred = torch.where(torch.arange(block, device=x.device) < n, centred, 0)
        rstd = (centred.square().sum(1, keepdim=True) / n + eps).rsqrt()
        ctx.save_for_backward(x, weight, mean, rstd)
        return (centred[:, :n] * rstd * weight + bias).to(x.dtype).reshape(x.shape)

    @staticmethod
    def backward(ctx, dy):
        x, weight, mean, rstd = ctx.saved_tensors
        dy = dy.reshape(-1, x.shape[-1]).to(mean.dtype)
        normed = (x.reshape(dy.shape) - mean) * rstd
        wdy = dy * weight
        dx = (wdy - normed * (normed * wdy).mean(1, keepdim=True) - wdy.mean(1, keepdim=True)) * rstd
        dw, db = (dy * normed).sum(0), dy.sum(0)
        return dx.to(x.dtype).reshape(x.shape), dw.to(weight.dtype), db.to(weight.dtype), None, None


def bad(x, weight, bias, eps=1e-6):
    return _LayerNorm.apply(x, weight, bias, eps, False)


def ok(x, weight, bias, eps=1e-6):
    return _LayerNorm.apply(x, weight, bias, eps, True)


def example():
    return tuple(torch.randn(shape, requires_grad=True) for shape in ((4, 16, 128), (128,), (128,)))


def _run(fn, args, dy, dtype=None, **options):
    args = [
        a.detach().to(dtype or a.dtype).requires_grad_(a.requires_grad) if a.is_floating_point() else a for a in args
    ]
    out = fn(*args, **options)
    return [
        t.double() for t in (out, *torch.autograd.grad(out, [a for a in args if a.requires_grad], dy.to(out.dtype)))
    ]


def _matches(fn, args):
    dy = torch.randn_like(args[0])
    pairs = zip(_run(fn, args, dy), _run(reference, args, dy, torch.float64))
    return all(torch.allclose(a, b, atol=1e-4, rtol=1e-4) for a, b in pairs)


def trigger():
    torch.manual_seed(0)
    assert _matches(ok, example())
    args = [t.requires_grad_() for t in (torch.randn(1, 1, 1023) + 2, torch.randn(1023), torch.randn(1023))]
    assert _matches(ok, args) and not _matches(bad, args)
