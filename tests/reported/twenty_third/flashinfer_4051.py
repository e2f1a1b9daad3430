"""flashinfer-ai/flashinfer#4051: an empty attention state is zeros with a log-sum-exp of -inf. Merging two of them
subtracts -inf from -inf, so the output and the log-sum-exp are both NaN. The report asks that they merge to an empty
one.

Chosen: merge_state. The fix here subtracts zero when the maximum is -inf, and does not divide by a zero sum.
"""

import math

import torch

from tests.reported.comparing import relative_error


def reference(v_a, s_a, v_b, s_b):
    """v is [tokens, heads, dim] and s [tokens, heads], a logarithm to base 2."""
    s = torch.stack([s_a, s_b]).double() * math.log(2)
    weight = torch.where(s.isneginf().all(0), 0, s.softmax(0))[..., None]
    return (weight[0] * v_a + weight[1] * v_b).to(v_a.dtype), (s.logsumexp(0) / math.log(2)).to(s_a.dtype)


def _kernel(v_a, s_a, v_b, s_b, fixed):
    assert v_a.ndim == 3 and v_a.shape == v_b.shape and s_a.shape == s_b.shape == v_a.shape[:2]
    top = torch.maximum(s_a.float(), s_b.float())
    if fixed:
        top = top.masked_fill(top.isneginf(), 0)
    a, b = (s_a.float() - top).exp2(), (s_b.float() - top).exp2()
    total = a + b
    divisor = total.masked_fill(total == 0, 1) if fixed else total
    v = (a / divisor)[..., None] * v_a.float() + (b / divisor)[..., None] * v_b.float()
    return v.to(v_a.dtype), (total.log2() + top).to(s_a.dtype)


def bad(v_a, s_a, v_b, s_b):
    return _kernel(v_a, s_a, v_b, s_b, False)


def ok(v_a, s_a, v_b, s_b):
    return _kernel(v_a, s_a, v_b, s_b, True)


def example():
    torch.manual_seed(0)
    return torch.randn(16, 4, 64).half(), torch.randn(16, 4), torch.randn(16, 4, 64).half(), torch.randn(16, 4)


def trigger():
    assert relative_error(ok(*example()), reference(*example())) < 2e-3
    empty = (torch.zeros(1, 1, 64).half(), torch.full((1, 1), -torch.inf)) * 2
    assert all(torch.equal(got, want) for got, want in zip(ok(*empty), reference(*empty), strict=True))
    assert all(got.isnan().all() for got in bad(*empty))
