"""triton-lang/triton#2654: an fp32 matmul cuts its operands to TF32, so whole numbers above 2048 come out wrong.

Truncation to 10 mantissa bits is inferred from the printed values (2049 gives 2048, 2051 gives 2050). I cast the
matmul as linear.
"""

import torch
import torch.nn.functional as F

op = "linear"
cell = {"dtype": "fp32", "autocast": "off"}


def ok(input, weight, bias=None):
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else input.dtype
    with torch.autocast("cpu", enabled=False):
        return F.linear(input.float(), weight.float(), None if bias is None else bias.float()).to(dtype)


class TF32(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return (x.view(torch.int32) & -8192).view(torch.float32) if x.dtype == torch.float32 else x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad


def bad(input, weight, bias=None):
    return ok(TF32.apply(input), TF32.apply(weight), bias)


def trigger():
    a, b = torch.eye(46), torch.arange(46.0 * 46).view(46, 46)
    assert torch.equal(ok(a, b.T), b)
    assert bad(a, b.T).flatten()[2047:2052].tolist() == [2047, 2048, 2048, 2050, 2050]
