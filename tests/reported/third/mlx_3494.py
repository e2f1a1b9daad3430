"""ml-explore/mlx#3494: RoPE's path for a single contiguous token sizes its grid by the heads alone, so only the first
sequence of a batch is written.

Chosen: the whole head is rotated, in halves, and output that is never written reads as zero, as in the report.
"""

import torch

from tests.reported.comparing import outputs_agree


def reference(x, offset, base=10000.0):
    length, half = x.shape[-2], x.shape[-1] // 2
    dtype = torch.promote_types(x.dtype, torch.float32)
    angle = torch.outer(torch.arange(length, dtype=dtype) + offset, base ** (-torch.arange(half, dtype=dtype) / half))
    a, b = x[..., :half], x[..., half:]
    return torch.cat([a * angle.cos() - b * angle.sin(), a * angle.sin() + b * angle.cos()], -1).to(x.dtype)


def _rotate(x, angle):
    a, b = x.float().chunk(2, -1)
    cos, sin = angle.cos(), angle.sin()
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


def _kernel(x, offset, base, fixed):
    batch, heads, length, dim = x.shape
    assert dim % 2 == 0
    frequencies = base ** (-torch.arange(dim // 2).float() / (dim // 2))
    out = torch.zeros(x.shape, dtype=x.dtype)
    if length == 1 and x.is_contiguous():
        grid = batch * heads if fixed else heads
        out.view(-1, dim)[:grid] = _rotate(x.view(-1, dim)[:grid], offset * frequencies)
    else:
        out[:] = _rotate(x, (torch.arange(length).float() + offset)[:, None] * frequencies)
    return out


def bad(x, offset, base=10000.0):
    return _kernel(x, offset, base, fixed=False)


def ok(x, offset, base=10000.0):
    return _kernel(x, offset, base, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.randn(2, 4, 16, 64, dtype=torch.float16), 0


def trigger():
    assert outputs_agree(reference, ok, example(), 2e-3)
    args = torch.randn(1, 4, 1, 128, dtype=torch.float16).repeat(2, 1, 1, 1), 5
    assert not outputs_agree(reference, bad, args, 2e-3)
    assert outputs_agree(reference, ok, args, 2e-3)
