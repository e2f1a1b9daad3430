"""linkedin/Liger-Kernel#1375: group norm's backward pass takes the last dimension as the size of a channel. With more
than one spatial dimension the input gradient's buffer is too small, and viewing it in the input's shape raises.

Chosen: the writes past the buffer, which come before the exception, are left out.
"""

import torch
import torch.nn.functional as F

from tests.reported.comparing import gradients_agree, outputs_and_gradients


def reference(x, weight, bias, num_groups, eps=1e-6):
    return F.group_norm(x, num_groups, weight, bias, eps)


class _Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias, num_groups, eps, fixed):
        assert x.dim() >= 3 and x.shape[1] % num_groups == 0
        groups = x.float().reshape(x.shape[0], num_groups, x.shape[1] // num_groups, -1)
        mean = groups.mean((2, 3), keepdim=True)
        rstd = ((groups - mean).square().mean((2, 3), keepdim=True) + eps).rsqrt()
        ctx.save_for_backward(x, weight, bias, mean, rstd)
        ctx.num_groups, ctx.fixed = num_groups, fixed
        w, b = (t.float().reshape(num_groups, -1, 1) for t in (weight, bias))
        return ((groups - mean) * rstd * w + b).reshape(x.shape).to(x.dtype)

    @staticmethod
    def backward(ctx, dy):
        x, weight, bias, mean, rstd = ctx.saved_tensors
        shape = dy.shape
        hidden = shape[2:].numel() if ctx.fixed else shape[-1]
        layout = shape[0], ctx.num_groups, shape[1] // ctx.num_groups, -1
        dy = dy.float().reshape(layout)[..., :hidden]
        normed = (x.float().reshape(layout)[..., :hidden] - mean) * rstd
        wdy = dy * weight.float().reshape(ctx.num_groups, -1, 1)
        dx = (wdy - normed * (normed * wdy).mean((2, 3), keepdim=True) - wdy.mean((2, 3), keepdim=True)) * rstd
        dweight, dbias = (dy * normed).sum((0, 3)).flatten(), dy.sum((0, 3)).flatten()
        return dx.reshape(shape).to(x.dtype), dweight.to(weight.dtype), dbias.to(bias.dtype), None, None, None


def bad(x, weight, bias, num_groups, eps=1e-6):
    return _Kernel.apply(x, weight, bias, num_groups, eps, False)


def ok(x, weight, bias, num_groups, eps=1e-6):
    return _Kernel.apply(x, weight, bias, num_groups, eps, True)


def example():
    torch.manual_seed(0)
    x, weight, bias = (torch.randn(shape, requires_grad=True) for shape in ((2, 16, 64), (16,), (16,)))
    return x, weight, bias, 4


def trigger():
    assert gradients_agree(reference, ok, example(), 1e-4)
    args = (torch.randn(2, 16, 8, 8, requires_grad=True), *example()[1:])
    assert gradients_agree(reference, ok, args, 1e-4)
    message = ""
    try:
        outputs_and_gradients(bad, args)
    except RuntimeError as error:
        message = str(error)
    assert "invalid for input of size" in message
