"""ml-explore/mlx#641: the remainder kernel uses C's fmod and %, whose result has the sign of the numerator. The op
follows NumPy, where it has the sign of the divisor, so operands of opposite signs give a wrong result.

Chosen: real and signed integer types only; both operands have the same type and are broadcast.
"""

import torch

TYPES = torch.float16, torch.bfloat16, torch.float32, torch.int32, torch.int64


def reference(x, y):
    return torch.remainder(x, y)


def _remainder(x, y, fixed):
    assert x.dtype == y.dtype and x.dtype in TYPES
    assert x.is_floating_point() or (y != 0).all()
    dtype = x.dtype
    x, y = torch.broadcast_tensors(x, y)
    if x.is_floating_point():
        x, y = x.float(), y.float()
    rest = torch.fmod(x, y)
    if fixed:
        rest = torch.where((rest != 0) & ((rest < 0) != (y < 0)), rest + y, rest)
    return rest.to(dtype)


def bad(x, y):
    return _remainder(x, y, False)


def ok(x, y):
    return _remainder(x, y, True)


def example():
    return torch.randn(16, 64), torch.rand(16, 64) + 0.5


def trigger():
    def right(kernel, x, y):
        return torch.allclose(kernel(x, y).double(), reference(x.double(), y.double()), atol=1e-6)

    torch.manual_seed(0)
    assert right(ok, *example())
    for dtype in (torch.int32, torch.float32):
        x, y = torch.arange(-5, 5, dtype=dtype), torch.tensor(3, dtype=dtype)
        assert right(ok, x, y) and not right(bad, x, y)
