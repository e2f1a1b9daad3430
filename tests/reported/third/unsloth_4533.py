"""unslothai/unsloth#4533: the RMS norm's backward pass returns no gradient for the weight. That suits LoRA, where the
weight is frozen, but in full fine-tuning the weight never learns.

Chosen: the example is the LoRA setting, and the fixed twin sums the weight's gradient over the rows in fp32.
"""

import torch

from tests.reported.comparing import gradients_agree


def reference(x, weight, eps=1e-6):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


class _Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, eps, fixed):
        rows = x.float().reshape(-1, x.shape[-1])
        rstd = torch.rsqrt(rows.square().mean(-1, keepdim=True) + eps)
        ctx.save_for_backward(x, weight, rstd)
        ctx.fixed = fixed
        return (rows * rstd * weight.float()).reshape(x.shape).to(x.dtype)

    @staticmethod
    def backward(ctx, dy):
        x, weight, rstd = ctx.saved_tensors
        dy = dy.float().reshape(-1, x.shape[-1])
        normed = x.float().reshape(dy.shape) * rstd
        wdy = dy * weight.float()
        dx = rstd * (wdy - normed * (wdy * normed).mean(-1, keepdim=True))
        dweight = (dy * normed).sum(0).to(weight.dtype) if ctx.fixed else None
        return dx.reshape(x.shape).to(x.dtype), dweight, None, None


def bad(x, weight, eps=1e-6):
    return _Kernel.apply(x, weight, eps, False)


def ok(x, weight, eps=1e-6):
    return _Kernel.apply(x, weight, eps, True)


def example():
    torch.manual_seed(0)
    return torch.randn(2, 16, 256, dtype=torch.bfloat16, requires_grad=True), torch.randn(256, dtype=torch.bfloat16)


def trigger():
    assert gradients_agree(reference, ok, example(), 1e-2)
    x, weight = example()
    args = x, weight.requires_grad_()
    assert not gradients_agree(reference, bad, args, 1e-2)
    assert gradients_agree(reference, ok, args, 1e-2)
