"""tenstorrent/tt-metal#53204: layer norm's backward reuses a register without zeroing it, so mean(dy * gamma) is
subtracted from dx twice.

Chosen: the first of the report's two faults, which holds on all shapes and paths.
"""

import torch
import torch.nn.functional as F

op = "layer_norm"
cell = {"dtype": "bf16", "autocast": "off"}


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w, eps, faulty):
        xhat = F.layer_norm(x, x.shape[-1:], eps=eps)
        ctx.save_for_backward(x, xhat, w)
        ctx.eps, ctx.faulty = eps, faulty
        return xhat * w

    @staticmethod
    def backward(ctx, dy):
        x, xhat, w = ctx.saved_tensors
        rstd = torch.rsqrt((x - x.mean(-1, keepdim=True)).square().mean(-1, keepdim=True) + ctx.eps)
        g = dy * w
        first = g.mean(-1, keepdim=True)
        register = (first if ctx.faulty else 0) + xhat * (g * xhat).mean(-1, keepdim=True)
        dx = rstd * (g - first - register)
        return dx, (dy * xhat).sum(0), None, None


def _kernel(faulty, input, shape, weight, bias, eps):
    with torch.autocast("cpu", enabled=False):
        x = input.float().flatten(-len(shape)).unsqueeze(0).flatten(0, -2)
        w = x.new_ones(x.shape[1]) if weight is None else weight.float().flatten()
        y = _Norm.apply(x, w, eps, faulty).reshape(input.shape)
        return (y if bias is None else y + bias.float()).to(input.dtype)


def bad(input, normalized_shape, weight=None, bias=None, eps=1e-5):
    return _kernel(True, input, normalized_shape, weight, bias, eps)


def ok(input, normalized_shape, weight=None, bias=None, eps=1e-5):
    return _kernel(False, input, normalized_shape, weight, bias, eps)


def trigger():
    torch.manual_seed(0)
    x, w, dy = torch.randn(8, 64).bfloat16().requires_grad_(), torch.rand(64).bfloat16(), torch.rand(8, 64).bfloat16()
    (want,) = torch.autograd.grad(F.layer_norm(x.double(), (64,), w.double()), x, dy.double())
    error = lambda f: (torch.autograd.grad(f(x, (64,), w), x, dy)[0] - want).abs().max()
    assert error(ok) < 0.02 and error(bad) > 0.15
