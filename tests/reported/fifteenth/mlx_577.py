"""ml-explore/mlx#577: max on the GPU reduces with Metal's SIMD instructions, which pass over NaN. A slice that holds a
NaN gives its largest number, where NumPy gives NaN.

Chosen: floating types, one axis, and groups of 32 lanes that start from -inf.
"""

import torch
import torch.nn.functional as F

LANES = 32


def reference(x, axis):
    return x.amax(axis)


def _kernel(x, axis, fixed):
    assert x.numel() > 0 and -x.ndim <= axis < x.ndim and x.dtype in (torch.float16, torch.bfloat16, torch.float32)
    values = x.movedim(axis, -1)
    while True:
        groups = F.pad(values, (0, -values.shape[-1] % LANES), value=-torch.inf).unflatten(-1, (-1, LANES))
        values = groups.masked_fill(groups.isnan(), -torch.inf).amax(-1)
        if fixed:
            values = values.masked_fill(groups.isnan().any(-1), torch.nan)
        if values.shape[-1] == 1:
            return values[..., 0]


def bad(x, axis):
    return _kernel(x, axis, fixed=False)


def ok(x, axis):
    return _kernel(x, axis, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.randn(16, 64), 0


def _right(kernel, args):
    want = reference(*(a.double() if torch.is_tensor(a) and a.is_floating_point() else a for a in args))
    return torch.allclose(kernel(*args).double(), want.double(), rtol=0, atol=0, equal_nan=True)


def trigger():
    assert _right(ok, example())
    args = example()
    args[0][3, 5] = torch.nan
    assert _right(ok, args)
    assert not _right(bad, args)
