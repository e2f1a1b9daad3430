"""flagos-ai/FlagGems#5490: layer_norm's backward takes input.shape[0] for the row count, whatever the rank.

I chose that out-of-bounds reads give zeros and out-of-bounds writes are dropped.
"""

import torch
import torch.nn.functional as F

op = "layer_norm"
cell = {"dtype": "fp32", "autocast": "off"}


def ok(input, normalized_shape, weight=None, bias=None, eps=1e-5):
    with torch.autocast("cpu", enabled=False):
        w, b = (None if t is None else t.float() for t in (weight, bias))
        return F.layer_norm(input.float(), normalized_shape, w, b, eps).to(input.dtype)


def read(t, count):
    return F.pad(t.float().flatten()[:count], (0, max(0, count - t.numel())))


class Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, shape, w, b, eps):
        var, mean = torch.var_mean(x.float(), tuple(range(-len(shape), 0)), correction=0)
        ctx.save_for_backward(x, w, b, mean, (var + eps).rsqrt())
        return ok(x, shape, w, b, eps)

    @staticmethod
    def backward(ctx, dy):
        x, w, b, mean, rstd = ctx.saved_tensors
        m = x.shape[0]
        mean, rstd, dy = read(mean, m)[:, None], read(rstd, m)[:, None], dy.float().reshape(m, -1)
        xhat = (x.float().reshape(m, -1) - mean) * rstd
        g = dy if w is None else dy * read(w, dy.shape[1])
        dx = rstd * (g - g.mean(1, True) - xhat * (g * xhat).mean(1, True))
        dw, db = (
            None if p is None else read(t.sum(0), p.numel()).view(p.shape).to(p.dtype)
            for p, t in ((w, dy * xhat), (b, dy))
        )
        return dx.reshape(x.shape).to(x.dtype), None, dw, db, None


def bad(input, normalized_shape, weight=None, bias=None, eps=1e-5):
    return Kernel.apply(input, tuple(normalized_shape), weight, bias, eps)


def trigger():
    torch.manual_seed(0)
    x, w, b = (torch.randn(s, requires_grad=True) for s in ((52, 7, 64), 64, 64))
    dy = torch.randn_like(x)
    grads = (torch.autograd.grad(f(x, (64,), w, b), (x, w, b), dy) for f in (F.layer_norm, ok, bad))
    for want, good, wrong in zip(*grads):
        assert torch.allclose(good, want, atol=1e-4)
        assert (wrong - want).abs().max() > 0.1
