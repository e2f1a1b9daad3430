"""ml-explore/mlx#2346: the min reduction combines values with a plain less-than and a SIMD minimum, both of which pass
over NaN, so a row that holds a NaN returns its smallest number instead.

Chosen: the last axis of a floating tensor, up to 1024 threads a row, the new value on the left of the comparison.
"""

import torch
import torch.nn.functional as F


def reference(x):
    return x.amin(-1)


def _kernel(x, fixed):
    assert x.is_floating_point() and x.shape[-1] > 0
    threads = min(1024, 1 << (x.shape[-1] - 1).bit_length())

    def combine(a, b):
        least = torch.where(a < b, a, b)
        return torch.where(a.isnan() | b.isnan(), torch.nan, least) if fixed else least

    total = x.new_full((*x.shape[:-1], threads), torch.inf)
    for values in F.pad(x, (0, -x.shape[-1] % threads), value=torch.inf).split(threads, -1):
        total = combine(values, total)
    while total.shape[-1] > 1:
        total = combine(*total.chunk(2, -1))
    return total[..., 0]


def bad(x):
    return _kernel(x, fixed=False)


def ok(x):
    return _kernel(x, fixed=True)


def example():
    torch.manual_seed(0)
    return (torch.randn(16, 128),)


def _right(fn, x):
    return torch.allclose(fn(x).double(), reference(x.double()), rtol=0, atol=0, equal_nan=True)


def trigger():
    assert _right(ok, *example())
    assert _right(bad, *example())
    x = torch.randn(4, 4) * 10
    x[0, 1] = x[2, 3] = x[3, 0] = torch.nan
    assert _right(ok, x)
    assert not _right(bad, x)
