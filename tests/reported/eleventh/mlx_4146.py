"""ml-explore/mlx#4146: the median sorts and takes the middle. Sorting moves NaN to the end, so a slice that holds one
gets a finite median, while the maximum, minimum and mean all give NaN.

Chosen: one axis; floating-point inputs only.
"""

import torch

from tests.reported.comparing import outputs_agree


def reference(x, dim=-1):
    low, high = (x.double().quantile(0.5, dim, interpolation=side) for side in ("lower", "higher"))
    return ((low + high) / 2).to(x.dtype)


def _kernel(x, dim, fixed):
    assert x.is_floating_point() and x.ndim > 0 and x.numel() > 0
    ordered, n = x.float().sort(dim).values, x.shape[dim]
    middle = ordered.select(dim, n // 2)
    if n % 2 == 0:
        middle = middle / 2 + ordered.select(dim, n // 2 - 1) / 2
    return (middle.masked_fill(x.isnan().any(dim), torch.nan) if fixed else middle).to(x.dtype)


def bad(x, dim=-1):
    return _kernel(x, dim, fixed=False)


def ok(x, dim=-1):
    return _kernel(x, dim, fixed=True)


def example():
    torch.manual_seed(0)
    return (torch.randn(8, 32),)


def trigger():
    assert outputs_agree(reference, ok, example(), 1e-6)
    args = example()
    args[0][2, 5] = torch.nan
    assert outputs_agree(reference, ok, args, 1e-6)
    assert not outputs_agree(reference, bad, args, 1e-6)
