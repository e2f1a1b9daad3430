"""ml-explore/mlx#4108: divmod truncates the quotient toward zero and keeps the C remainder, so both are wrong when
the operands have opposite signs.

Chosen: the CPU kernel, for floats; the fixed quotient is derived from the remainder, so that the pair stays
consistent when x / y rounds to a whole number; the example has the ranges of upstream's earlier test.
"""

import torch


def reference(x, y):
    return torch.div(x, y, rounding_mode="floor"), torch.remainder(x, y)


def _kernel(x, y, fixed):
    assert x.dtype == y.dtype and x.is_floating_point()
    a, b = (t.to(torch.promote_types(x.dtype, torch.float32)) for t in (x, y))
    rest = torch.fmod(a, b)
    quotient = (a - rest) / b
    whole = quotient.floor()
    quotient = torch.where(b == 0, a / b, whole + (quotient - whole > 0.5))
    if fixed:
        wrap = (rest != 0) & ((rest < 0) != (b < 0))
        quotient, rest = torch.where(wrap, quotient - 1, quotient), torch.where(wrap, rest + b, rest)
    return quotient.to(x.dtype), rest.to(x.dtype)


def bad(x, y):
    return _kernel(x, y, False)


def ok(x, y):
    return _kernel(x, y, True)


def example():
    return torch.empty(16, 32).uniform_(1, 100), torch.empty(16, 32).uniform_(1, 100)


def _matches(fn, x, y):
    pairs = zip(fn(x, y), reference(x.double(), y.double()))
    return all(torch.allclose(a.double(), b, atol=1e-6) for a, b in pairs)


def trigger():
    torch.manual_seed(0)
    assert _matches(ok, *example())
    x, y = torch.tensor([-7.0, 7.0, -7.5, 6.0]), torch.tensor([2.0, -2.0, -2.0, -3.0])
    assert _matches(ok, x, y) and not _matches(bad, x, y)
