"""ml-explore/mlx#3361: fused attention keeps the column of the mask in a 16-bit integer. From key 32768 on it wraps
round, and the kernel adds mask values from the wrong place.

Chosen: an additive mask of one row or a row per query, shared by all heads; reads before the start of the mask give
zero; tiles of 256 keys; no grouped heads.
"""

import torch

from tests.reported.comparing import outputs_agree

TILE = 256


def reference(q, k, v, mask):
    return (q @ k.mT * q.shape[-1] ** -0.5 + mask).softmax(-1) @ v


def _kernel(q, k, v, mask, fixed):
    n = k.shape[2]
    assert k.shape == v.shape and q.shape[:2] == k.shape[:2] and mask.shape in ((1, n), (q.shape[2], n))
    flat, row_start = mask.flatten().float(), torch.arange(len(mask))[:, None] * n
    top = torch.full((*q.shape[:3], 1), torch.finfo(torch.float32).min)
    total, acc, scaled = torch.zeros_like(top), torch.zeros(q.shape), q.float() * q.shape[-1] ** -0.5
    for start in range(0, n, TILE):
        keys = slice(start, min(start + TILE, n))
        at = row_start + torch.arange(keys.start, keys.stop).to(torch.int32 if fixed else torch.int16)
        s = scaled @ k[:, :, keys].float().mT + torch.where(at >= 0, flat[at.clamp(min=0)], 0)
        new = torch.maximum(top, s.amax(-1, keepdim=True))
        p, shrink = (s - new).exp(), (top - new).exp()
        total = total * shrink + p.sum(-1, keepdim=True)
        acc, top = acc * shrink + p @ v[..., keys, :].float(), new
    return (acc / total).to(q.dtype)


def bad(q, k, v, mask):
    return _kernel(q, k, v, mask, fixed=False)


def ok(q, k, v, mask):
    return _kernel(q, k, v, mask, fixed=True)


def example():
    torch.manual_seed(0)
    q, k, v = (torch.randn(1, 4, n, 64).half() for n in (32, 128, 128))
    return q, k, v, torch.randn(32, 128).half()


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 4e-3)


def trigger():
    assert _right(ok, example())
    q, k, v = (torch.randn(1, 1, n, 64).half() for n in (16, 36864, 36864))
    mask = torch.full((1, 36864), -1e4).half()
    mask[:, -1024:] = 0
    args = (q, k, v, mask)
    assert _right(ok, args)
    assert not _right(bad, args)
