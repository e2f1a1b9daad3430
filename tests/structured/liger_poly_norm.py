"""Liger's PolyNorm: a weighted sum of the RMS-normalised cube, square and first power of each row, plus a bias."""

import torch

kwargs = {"eps": 1e-6}


def reference(x, weight, bias, eps=1e-6):
    def norm(u):
        return u / torch.sqrt(u.pow(2).mean(-1, keepdim=True) + eps)

    h, w = x.float(), weight.float()
    return (w[0] * norm(h**3) + w[1] * norm(h**2) + w[2] * norm(h) + bias.float()).to(x.dtype)


class PolyNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias, eps):
        h = x.float().view(-1, x.shape[-1])
        powers = torch.stack([h * h * h, h * h, h])
        rstd = torch.rsqrt((powers * powers).sum(-1, keepdim=True) / h.shape[1] + eps)
        ctx.save_for_backward(x, weight, rstd)
        return ((powers * rstd * weight.float()[:, None, None]).sum(0) + bias.float()).view(x.shape).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        x, weight, rstd = ctx.saved_tensors
        h = x.float().view(-1, x.shape[-1])
        g = grad.float().reshape(h.shape)
        hat = torch.stack([h * h * h, h * h, h]) * rstd
        dots = (g * hat).sum(-1, keepdim=True)
        dp = (g - hat * dots / h.shape[1]) * rstd * weight.float()[:, None, None]
        dx = 3 * h * h * dp[0] + 2 * h * dp[1] + dp[2]
        return (
            dx.reshape(x.shape).to(x.dtype),
            dots.sum((1, 2)).to(weight.dtype),
            g.sum().view(1).to(weight.dtype),
            None,
        )


def ok(x, weight, bias, eps=1e-6):
    assert weight.shape == (3,) and bias.shape == (1,) and weight.dtype == bias.dtype and x.shape[-1] <= 65536
    return PolyNorm.apply(x.contiguous(), weight, bias, eps)


def example():
    torch.manual_seed(0)
    return (
        torch.randn(2, 16, 256).bfloat16().requires_grad_(),
        torch.full((3,), 1 / 3).bfloat16().requires_grad_(),
        torch.ones(1).bfloat16().requires_grad_(),
    )
