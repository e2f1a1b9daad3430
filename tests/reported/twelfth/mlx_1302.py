"""ml-explore/mlx#1302: the variance is taken as the mean of the squares less the square of the mean. For values close
to each other the difference is rounding noise and may be negative, so the standard deviation is NaN.

Chosen: the last axis, with no correction and fp32 arithmetic; the fix centres the values first, as #1314 does.
"""

import torch

from tests.reported.comparing import outputs_agree


def reference(x):
    return x.std(-1, correction=0)


def _kernel(x, fixed):
    assert x.ndim >= 1 and x.numel() > 0 and x.dtype in (torch.float16, torch.bfloat16, torch.float32)
    values = x.float()
    mean = values.mean(-1, keepdim=True)
    variance = (values - mean).square().mean(-1) if fixed else values.square().mean(-1) - mean[..., 0].square()
    return variance.sqrt().to(x.dtype)


def bad(x):
    return _kernel(x, fixed=False)


def ok(x):
    return _kernel(x, fixed=True)


def example():
    torch.manual_seed(0)
    return (torch.randn(8, 64),)


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-3, atol=1e-7)


def trigger():
    assert _right(ok, example())
    args = (torch.tensor([[-0.8212978, -0.8214609]]),)
    assert _right(ok, args)
    assert not _right(bad, args)
