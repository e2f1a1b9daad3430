"""ml-explore/mlx#4047: the cumulative maximum combines two values with `a >= b ? a : b`, which keeps or drops a NaN
depending on the side it is on, so a NaN does not carry on to the end of the scan.

Chosen: an inclusive forward scan over the last axis, with one value per lane.
"""

import torch
import torch.nn.functional as F

SIMD = 32


def reference(x):
    return x.cummax(-1).values


def _combine(a, b, fixed):
    larger = torch.where(a >= b, a, b)
    return larger.masked_fill(a.isnan() | b.isnan(), torch.nan) if fixed else larger


def _scan(x, fixed):
    assert x.is_floating_point() and x.ndim >= 1 and x.shape[-1] > 0
    length = x.shape[-1]
    lanes = F.pad(x, (0, -length % SIMD), value=-torch.inf).unflatten(-1, (-1, SIMD))
    for shift in (1, 2, 4, 8, 16):
        lanes = _combine(lanes, F.pad(lanes[..., :-shift], (shift, 0), value=-torch.inf), fixed)
    if length > SIMD:
        before = F.pad(_scan(lanes[..., :-1, -1], fixed), (1, 0), value=-torch.inf)
        lanes = _combine(lanes, before[..., None], fixed)
    return lanes.flatten(-2)[..., :length].contiguous()


def bad(x):
    return _scan(x, False)


def ok(x):
    return _scan(x, True)


def example():
    return (torch.randn(8, 100),)


def trigger():
    def right(kernel, x):
        return torch.allclose(kernel(x).double(), reference(x.double()), rtol=0, atol=0, equal_nan=True)

    torch.manual_seed(0)
    assert right(ok, *example())
    x = torch.tensor([1.0, 3.0, torch.nan, 5.0, 4.0])
    assert right(ok, x) and not right(bad, x)
