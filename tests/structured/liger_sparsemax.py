"""Liger's sparsemax along the last axis: a sort and a cumulative sum give the threshold, and the backward centres the
gradient on the support.
"""

import torch


def reference(x):
    z = x - x.amax(-1, keepdim=True).detach()
    ranks = torch.arange(1, x.shape[-1] + 1, dtype=x.dtype, device=x.device)
    ordered = z.sort(-1, descending=True).values
    sums = ordered.cumsum(-1)
    k = (1 + ranks * ordered > sums).sum(-1, keepdim=True).clamp(min=1)
    return torch.relu(z - (sums.gather(-1, k - 1) - 1) / k)


class Sparsemax(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ordered = x.float().sort(-1, descending=True).values
        top = ordered[..., :1]
        ordered = ordered - top
        ranks = torch.arange(1, x.shape[-1] + 1, device=x.device)
        support = ordered > (ordered.cumsum(-1) - 1) / ranks
        tau = (torch.where(support, ordered, 0).sum(-1, keepdim=True) - 1) / support.sum(-1, keepdim=True)
        out = (x.float() - top - tau).clamp(min=0).to(x.dtype)
        ctx.save_for_backward(out)
        return out

    @staticmethod
    def backward(ctx, grad):
        support = ctx.saved_tensors[0] > 0
        g = torch.where(support, grad.float(), 0)
        return torch.where(support, g - g.sum(-1, keepdim=True) / support.sum(-1, keepdim=True), 0).to(grad.dtype)


def ok(x):
    assert x.dim() >= 1 and x.shape[-1] <= 65536
    return Sparsemax.apply(x.contiguous())


def example():
    torch.manual_seed(0)
    return (torch.randn(2, 16, 128, requires_grad=True),)
