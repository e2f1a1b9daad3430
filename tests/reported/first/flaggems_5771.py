"""flagos-ai/FlagGems#5771: rms_norm saves the mean square where backward expects the inverse RMS.

The report names no dtype or input; fp32 and small activations, which give its near-zero gradients, are my choice.
"""

import torch
import torch.nn.functional as F

op = "rms_norm"
cell = {"dtype": "fp32", "autocast": "off"}


def ok(input, normalized_shape, weight=None, eps=None):
    with torch.autocast("cpu", enabled=False):
        w = None if weight is None else weight.float()
        return F.rms_norm(input.float(), normalized_shape, w, eps).to(input.dtype)


class Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, shape, w, eps):
        ctx.save_for_backward(x, w)
        ctx.shape, ctx.eps = shape, torch.finfo(torch.float32).eps if eps is None else eps
        return ok(x, shape, w, eps)

    @staticmethod
    def backward(ctx, dy):
        (x, w), dims = ctx.saved_tensors, tuple(range(-len(ctx.shape), 0))
        r = x.float().square().mean(dims, keepdim=True)
        xhat, g = x.float() * r, dy.float() * (1 if w is None else w.float())
        dx = (r * (g - xhat * (g * xhat).mean(dims, keepdim=True))).to(x.dtype)
        dw = None if w is None else (dy.float() * xhat).sum_to_size(w.shape).to(w.dtype)
        return dx, None, dw, None


def bad(input, normalized_shape, weight=None, eps=None):
    return Kernel.apply(input, tuple(normalized_shape), weight, eps)


def trigger():
    torch.manual_seed(0)
    x, w, dy = (0.05 * torch.randn(8, 64)).requires_grad_(), torch.randn(64), torch.randn(8, 64)
    want, good, wrong = (torch.autograd.grad(f(x, (64,), w, 1e-5), x, dy)[0] for f in (F.rms_norm, ok, bad))
    assert torch.allclose(good, want, atol=1e-4)
    assert wrong.norm() < 1e-2 * want.norm()
