"""linkedin/Liger-Kernel#370: RMSNorm's backward stores dX in dY's buffer, which a residual branch still needs.

The cause is from the fix, #376. A non-contiguous dY is copied first, and so survives.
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
        r = (x.float().square().mean(dims, keepdim=True) + ctx.eps).rsqrt()
        xhat, g = x.float() * r, dy.float() * (1 if w is None else w.float())
        dx = (r * (g - xhat * (g * xhat).mean(dims, keepdim=True))).to(x.dtype)
        dw = None if w is None else (dy.float() * xhat).sum_to_size(w.shape).to(w.dtype)
        dy = dy.contiguous()
        dy.data.copy_(dx)
        return dy, None, dw, None


def bad(input, normalized_shape, weight=None, eps=None):
    return Kernel.apply(input, tuple(normalized_shape), weight, eps)


def trigger():
    torch.manual_seed(0)
    x, w, dy = torch.randn(8, 32, requires_grad=True), torch.randn(32), torch.randn(8, 32)

    def grad(norm):
        residual = x * 2
        return torch.autograd.grad(residual + norm(x.sin(), (32,), w, 1e-6), x, dy.clone())[0]

    assert torch.allclose(grad(ok), grad(F.rms_norm), atol=1e-5)
    assert (grad(bad) - grad(F.rms_norm)).abs().max() > 0.1
