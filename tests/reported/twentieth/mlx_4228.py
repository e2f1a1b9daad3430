"""ml-explore/mlx#4228: InstanceNorm took the mean and the variance in the input's type. In float16 the variance of
finite values overflowed, and the channel collapsed to zero.

Chosen: channels last, no affine part, forward only; the faulty twin squares in the input's type but accumulates its
means in float32; the example is float32. Rests on the report's text alone.
"""

import torch

from tests.reported.comparing import relative_error


def reference(x, eps=1e-5):
    wide, axes = x.float(), tuple(range(1, x.dim() - 1))
    variance, mean = torch.var_mean(wide, axes, correction=0, keepdim=True)
    return ((wide - mean) * torch.rsqrt(variance + eps)).to(x.dtype)


def _kernel(x, eps, fixed):
    assert x.dim() >= 3
    rows = (x.float() if fixed else x).flatten(1, -2)
    centred = rows - rows.float().mean(1, keepdim=True).to(rows.dtype)
    variance = (centred * centred).float().mean(1, keepdim=True).to(rows.dtype)
    return (centred * torch.rsqrt(variance + eps)).to(x.dtype).reshape(x.shape)


def bad(x, eps=1e-5):
    return _kernel(x, eps, False)


def ok(x, eps=1e-5):
    return _kernel(x, eps, True)


def example():
    torch.manual_seed(0)
    return (torch.randn(2, 8, 8, 16),)


def trigger():
    assert relative_error(ok(*example()), reference(*example())) < 1e-5
    x = (example()[0] * 512).half()
    assert relative_error(ok(x), reference(x)) < 2e-3
    assert relative_error(bad(x), reference(x)) > 0.5
