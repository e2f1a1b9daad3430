"""ml-explore/mlx#3494: RoPE's path for a single contiguous token sizes its grid by the heads alone, so only the first
sequence of a batch is written.

Chosen: the whole head is rotated, in halves, and output that is never written reads as zero, as in the report.
"""

import torch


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


def _right(fn, args, tol):
    want = reference(*(a.double() if torch.is_tensor(a) and a.is_floating_point() else a for a in args))
    got = fn(*args)
    pairs = zip(got, want, strict=True) if isinstance(got, tuple) else [(got, want)]
    return all(torch.allclose(g.double(), w.double(), rtol=tol, atol=tol, equal_nan=True) for g, w in pairs)


def trigger():
    assert _right(ok, example(), 2e-3)
    args = torch.randn(1, 4, 1, 128, dtype=torch.float16).repeat(2, 1, 1, 1), 5
    assert not _right(bad, args, 2e-3)
    assert _right(ok, args, 2e-3)
