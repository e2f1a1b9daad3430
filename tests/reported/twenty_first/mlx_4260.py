"""ml-explore/mlx#4260: the variance summed the squares of the deviations. For complex input it should sum their
squared magnitudes; the result was complex, and could be negative.

Chosen: one axis; half precision is summed in float32; forward only; the example is real.
"""

import torch

from tests.reported.comparing import relative_error


def _wide(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def reference(x, axis, ddof=0):
    return _wide(x).var(axis, correction=ddof).to(x.real.dtype)


def _kernel(x, axis, ddof, fixed):
    count = x.shape[axis]
    assert (x.is_floating_point() or x.is_complex()) and 0 <= ddof < count
    deviation = _wide(x) - _wide(x).mean(axis, keepdim=True)
    if fixed and x.is_complex():
        squares, dtype = (deviation * deviation.conj()).real, x.real.dtype
    else:
        squares, dtype = deviation * deviation, x.dtype
    return (squares.sum(axis) / (count - ddof)).to(dtype)


def bad(x, axis, ddof=0):
    return _kernel(x, axis, ddof, False)


def ok(x, axis, ddof=0):
    return _kernel(x, axis, ddof, True)


def example():
    torch.manual_seed(0)
    return torch.randn(8, 32), 1


def trigger():
    z = (torch.randn(4, 16, dtype=torch.complex64), 1)
    for args in (example(), z):
        assert relative_error(ok(*args), reference(*args)) < 1e-5
    assert bad(*z).is_complex() and relative_error(bad(*z).real, reference(*z)) > 0.1
