"""davisking/dlib#3001: layer norm's backward indexes gamma by the sample instead of the feature when it sums the
variance's gradient.

The cause is read from the fix's diff. Chosen: a sample index past the end of gamma wraps round.
"""

import torch
import torch.nn.functional as F

op = "layer_norm"
cell = {"dtype": "fp32", "autocast": "off"}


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
        for_variance = dy * w[torch.arange(len(x)) % len(w), None] if ctx.faulty else g
        dx = rstd * (g - g.mean(-1, keepdim=True) - xhat * (for_variance * xhat).mean(-1, keepdim=True))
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
    x, w, dy = torch.randn(4, 20, requires_grad=True), torch.randn(20), torch.randn(4, 20)
    grad = lambda f: torch.autograd.grad(f(x, (20,), w), x, dy)[0]
    assert torch.allclose(grad(ok), grad(F.layer_norm), atol=1e-5)
    assert not torch.allclose(grad(bad), grad(F.layer_norm), atol=1e-2)
