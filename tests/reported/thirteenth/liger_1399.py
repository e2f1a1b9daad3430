"""linkedin/Liger-Kernel#1399: the cuTile RoPE kernel indexes its cosine and sine tables by batch, position and channel.
The vision helper passes tables without a batch axis, which the other backends accept, and the kernel crashes on their
rank.

Chosen: the forward only, into new tensors; the tables repeat their first half in the second, and only the first is
read.
"""

import torch

from tests.reported.comparing import outputs_agree


def reference(q, k, cos, sin):
    half, wide = q.shape[-1] // 2, torch.promote_types(q.dtype, torch.float32)
    cos, sin = (a[..., :half].unsqueeze(-3).to(wide) for a in (cos, sin))
    halves = ((x[..., :half], x[..., half:]) for x in (q, k))
    return tuple(torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(q.dtype) for a, b in halves)


def _kernel(q, k, cos, sin, fixed):
    assert q.ndim == k.ndim == 4 and q.dtype == k.dtype and q.dtype in (torch.float16, torch.bfloat16, torch.float32)
    batch, _, length, dim = q.shape
    assert len(k) == batch and k.shape[2:] == (length, dim) and dim % 2 == 0 and cos.shape == sin.shape
    assert cos.shape in ((length, dim), (1, length, dim), (batch, length, dim))
    if fixed and cos.ndim == 2:
        cos, sin = cos[None], sin[None]
    half, results = dim // 2, (torch.empty_like(q), torch.empty_like(k))
    for b in range(batch):
        c, s = (table[0 if len(table) == 1 else b, :, :half].float() for table in (cos, sin))
        for x, out in zip((q, k), results, strict=True):
            left, right = x[b, :, :, :half].float(), x[b, :, :, half:].float()
            out[b, :, :, :half], out[b, :, :, half:] = left * c - right * s, right * c + left * s
    return results


def bad(q, k, cos, sin):
    return _kernel(q, k, cos, sin, fixed=False)


def ok(q, k, cos, sin):
    return _kernel(q, k, cos, sin, fixed=True)


def example():
    torch.manual_seed(0)
    angles = (torch.arange(32.0)[:, None] * 1e4 ** (-torch.arange(32) / 32)).repeat(1, 1, 2)
    return torch.randn(2, 8, 32, 64), torch.randn(2, 2, 32, 64), angles.cos(), angles.sin()


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-5)


def trigger():
    assert _right(ok, example())
    q, k, cos, sin = example()
    args = q[:1], k[:1], cos[0], sin[0]
    assert _right(ok, args)
    try:
        bad(*args)
    except IndexError:
        return
    raise AssertionError("the faulty kernel did not crash")
