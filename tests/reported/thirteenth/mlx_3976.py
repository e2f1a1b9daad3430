"""ml-explore/mlx#3976: the CPU remainder takes the nearest remainder and moves it to the divisor's sign if the type is
signed. The C++ trait says that the library's own 16-bit floats are not, so their results can have the wrong sign.

Chosen: floating-point types only, with operands of one shape.
"""

import torch

from tests.reported.comparing import outputs_agree


def reference(a, b):
    return torch.remainder(a.double(), b.double()).to(a.dtype)


def _kernel(a, b, fixed):
    assert a.shape == b.shape and a.dtype == b.dtype and a.dtype in (torch.float16, torch.bfloat16, torch.float32)
    x, y = a.double(), b.double()
    r = torch.fmod(x, y)
    odd = torch.fmod(x, 2 * y).abs() >= y.abs()
    past_half = (2 * r.abs() > y.abs()) | ((2 * r.abs() == y.abs()) & odd)
    r = torch.where(past_half, r - y.copysign(r), r).to(a.dtype)
    if fixed or a.dtype == torch.float32:
        r = torch.where((r != 0) & ((r < 0) != (b < 0)), r + b, r)
    return r


def bad(a, b):
    return _kernel(a, b, fixed=False)


def ok(a, b):
    return _kernel(a, b, fixed=True)


def example():
    torch.manual_seed(0)
    return 10 * torch.randn(4, 32), (1 + torch.rand(4, 32)) * torch.randn(4, 32).sign()


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-3, atol=1e-6)


def trigger():
    assert _right(ok, example())
    args = tuple(a.half() for a in example())
    assert _right(ok, args)
    assert not _right(bad, args)
