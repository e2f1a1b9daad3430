"""flashinfer-ai/flashinfer#847: the batch decode kernel with inline RoPE never reads the query positions that the
caller gives. It always rotates the query as if it stood at the last key.

Chosen: a dense cache of equal lengths, heads first, in place of pages; no grouped heads; tiles of 128 keys; the
positions are always passed.
"""

import torch

from tests.reported.comparing import outputs_agree

TILE = 128


def _rotate(x, position):
    half, wide = x.shape[-1] // 2, torch.promote_types(x.dtype, torch.float32)
    angle = position[..., None].to(wide) * 10000 ** (-torch.arange(half, dtype=wide) / half)
    c, s = angle.cos().to(x.dtype), angle.sin().to(x.dtype)
    a, b = x.chunk(2, -1)
    return torch.cat([a * c - b * s, b * c + a * s], -1)


def reference(q, k, v, q_position):
    q, k = _rotate(q, q_position[:, None]), _rotate(k, torch.arange(k.shape[2]))
    return ((q[:, :, None] @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v)[:, :, 0]


def _kernel(q, k, v, q_position, fixed):
    batch, heads, n, dim = k.shape
    assert v.shape == k.shape and q.shape == (batch, heads, dim) and q_position.shape == (batch,)
    assert dim % 2 == 0 and n > 0
    position = q_position if fixed else torch.full((batch,), n - 1)
    query = _rotate(q.float(), position[:, None])[:, :, None] * dim**-0.5
    top = torch.full((batch, heads, 1, 1), torch.finfo(torch.float32).min)
    total, acc = torch.zeros_like(top), torch.zeros_like(query)
    for start in range(0, n, TILE):
        keys = slice(start, min(start + TILE, n))
        s = query @ _rotate(k[:, :, keys].float(), torch.arange(keys.start, keys.stop)).mT
        new = torch.maximum(top, s.amax(-1, keepdim=True))
        p, shrink = (s - new).exp(), (top - new).exp()
        total = total * shrink + p.sum(-1, keepdim=True)
        acc, top = acc * shrink + p @ v[..., keys, :].float(), new
    return (acc / total)[:, :, 0].to(q.dtype)


def bad(q, k, v, q_position):
    return _kernel(q, k, v, q_position, fixed=False)


def ok(q, k, v, q_position):
    return _kernel(q, k, v, q_position, fixed=True)


def example():
    torch.manual_seed(0)
    q, k, v = torch.randn(4, 4, 128).half(), torch.randn(4, 4, 54, 128).half(), torch.randn(4, 4, 54, 128).half()
    return q, k, v, torch.full((4,), 53, dtype=torch.int32)


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 4e-3)


def trigger():
    assert _right(ok, example())
    args = (*example()[:3], torch.tensor([53, 60, 100, 20], dtype=torch.int32))
    assert _right(ok, args)
    assert not _right(bad, args)
