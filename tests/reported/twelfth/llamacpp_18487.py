"""ggml-org/llama.cpp#18487: flash attention pads the last tile of keys with zeros, and the MMA kernel lets the zero
scores of that padding into the running maximum. When the real scores lie far below zero, their exponentials underflow.

Chosen: tiles of 64 keys; every padded lane reaches the maximum; one additive mask serves all heads and leaves each
query a key; the weights are rounded to fp16 for the second product, and the sums are fp32.
"""

import torch
from torch.nn.functional import pad

from tests.reported.comparing import outputs_agree

TILE = 64


def reference(q, k, v, mask):
    k, v, mask = (a.to(q.dtype) for a in (k, v, mask))
    return (q @ k.mT * q.shape[-1] ** -0.5 + mask).softmax(-1) @ v


def _kernel(q, k, v, mask, fixed):
    assert q.ndim == 3 and k.shape == v.shape and k.shape == (len(q), mask.shape[1], q.shape[2]) and k.numel() > 0
    assert q.dtype == torch.float32 and k.dtype == v.dtype == mask.dtype == torch.float16
    assert mask.shape == (q.shape[1], k.shape[1]) and mask.amax(1).isfinite().all()
    length, tail = k.shape[1], -k.shape[1] % TILE
    k, v, mask = pad(k.float(), (0, 0, 0, tail)), pad(v.float(), (0, 0, 0, tail)), pad(mask.float(), (0, tail))
    top = torch.full((*q.shape[:2], 1), torch.finfo(torch.float32).min / 2)
    total, acc = torch.zeros_like(top), torch.zeros(q.shape)
    for first in range(0, length, TILE):
        keys = slice(first, first + TILE)
        scores = q * q.shape[-1] ** -0.5 @ k[:, keys].mT + mask[:, keys]
        live = scores.masked_fill(torch.arange(first, first + TILE) >= length, -torch.inf)
        new = torch.maximum(top, (live if fixed else scores).amax(-1, keepdim=True))
        p, keep, top = (live - new).exp(), (top - new).exp(), new
        total, acc = total * keep + p.sum(-1, keepdim=True), acc * keep + p.half().float() @ v[:, keys]
    return acc / total


def bad(q, k, v, mask):
    return _kernel(q, k, v, mask, fixed=False)


def ok(q, k, v, mask):
    return _kernel(q, k, v, mask, fixed=True)


def example():
    torch.manual_seed(0)
    q, k, v, mask = (torch.rand(s) * 2 - 1 for s in ((4, 8, 64), (4, 113, 64), (4, 113, 64), (8, 113)))
    return q, k.half(), v.half(), mask.half()


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-3)


def trigger():
    assert _right(ok, example())
    *qkv, mask = example()
    args = *qkv, mask - 999
    assert _right(ok, args)
    assert not _right(bad, args)
