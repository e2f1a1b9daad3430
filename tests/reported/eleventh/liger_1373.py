"""linkedin/Liger-Kernel#1373: the total variation distance picks its gradient by whether p exceeds q, with no case for
equality, so a tied element gets the gradient of p < q in place of zero.

Chosen: the mean over the batch is the only reduction; no ignored rows; the target has no gradient.
"""

import torch

from tests.reported.comparing import gradients_agree


def reference(p, q):
    return (p - q.detach()).abs().sum() / 2 / len(p)


class _Distance(torch.autograd.Function):
    @staticmethod
    def forward(ctx, p, q, fixed):
        gap = p.float() - q.float()
        slope = torch.where(gap > 0, 0.5, -0.5) / len(p)
        ctx.save_for_backward(slope.masked_fill(gap == 0, 0) if fixed else slope)
        return ((gap.abs() / 2).sum(1).sum() / len(p)).to(p.dtype)

    @staticmethod
    def backward(ctx, grad):
        return (ctx.saved_tensors[0] * grad.float()).to(grad.dtype), None, None


def _kernel(p, q, fixed):
    assert p.ndim == 2 and p.shape == q.shape and p.dtype == q.dtype and len(p) > 0
    return _Distance.apply(p, q.detach(), fixed)


def bad(p, q):
    return _kernel(p, q, fixed=False)


def ok(p, q):
    return _kernel(p, q, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.randn(8, 128).softmax(-1).requires_grad_(), torch.randn(8, 128).softmax(-1)


def trigger():
    assert gradients_agree(reference, ok, example(), 1e-5)
    p, _ = example()
    args = p, p.detach().clone()
    assert gradients_agree(reference, ok, args, 1e-5)
    assert not gradients_agree(reference, bad, args, 1e-5)
