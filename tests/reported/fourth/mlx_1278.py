"""ml-explore/mlx#1278: outside the range of its polynomial path, Metal's expm1 returns r * r - 1 but never sets r to
2 ** x first. It squares the polynomial's -1, so inputs below -87 give 0 instead of -1.

Chosen: Taylor coefficients and a two-part ln 2 in place of the minimax fit and fused multiply-adds.
"""

import math

import torch


def reference(x):
    return torch.expm1(x)


def _kernel(x, fixed):
    assert x.dtype in (torch.float32, torch.float16, torch.bfloat16)
    a = x.float()
    n = (a / math.log(2)).round()
    f = (a - n * 0.693359375) - n * (math.log(2) - 0.693359375)
    series = torch.zeros_like(f)
    for order in range(8, 1, -1):
        series = series * f + 1 / math.factorial(order)
    small = f + f * f * series
    half = torch.exp2(n - 1)
    r = torch.where(n == 0, small, 2 * (small * half + (half - 0.5)))
    root = torch.exp2(a) if fixed else r
    return torch.where((a - 1).abs() > 88, root * root - 1, r).to(x.dtype)


def bad(x):
    return _kernel(x, fixed=False)


def ok(x):
    return _kernel(x, fixed=True)


def example():
    torch.manual_seed(0)
    return (torch.randn(16, 64),)


def _right(fn, x):
    return torch.allclose(fn(x), reference(x.double()).float(), rtol=1e-6, atol=0)


def trigger():
    assert _right(ok, *example())
    assert _right(bad, *example())
    x = torch.tensor([-88, -87, 0, 0.5, -0.5, 5, 87, 88, 89, 90])
    assert _right(ok, x)
    assert not _right(bad, x)
    assert _right(ok, torch.linspace(-200, 200, 40001))
