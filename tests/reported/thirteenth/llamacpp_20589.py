"""ggml-org/llama.cpp#20589: the Vulkan flash attention takes the dot product of queries and keys in fp16 even when its
accumulator type is fp32. GLM4's large values do not survive that, and its output is incoherent.

Chosen: no mask; fp32 queries and result with an fp16 cache; the scaled queries are multiplied four channels at a time,
and those partial dots are added in fp32; tiles of 64 keys.
"""

import torch

from tests.reported.comparing import outputs_agree

TILE = 64


def reference(q, k, v):
    return (q @ k.to(q.dtype).mT * q.shape[-1] ** -0.5).softmax(-1) @ v.to(q.dtype)


def _kernel(q, k, v, fixed):
    assert q.dtype == torch.float32 and k.dtype == v.dtype == torch.float16 and q.ndim == k.ndim == v.ndim == 3
    assert len(q) == len(k) and k.shape[:2] == v.shape[:2] and k.numel() > 0
    assert q.shape[2] == k.shape[2] and q.shape[2] % 8 == 0
    dot_type = torch.float32 if fixed else torch.float16
    quads = (q * q.shape[2] ** -0.5).to(dot_type).float().split(4, 2)
    top, total, acc = torch.full((*q.shape[:2], 1), -torch.inf), 0, 0
    for ks, vs in zip(k.float().split(TILE, 1), v.float().split(TILE, 1), strict=True):
        scores = sum((a @ b.mT).to(dot_type).float() for a, b in zip(quads, ks.split(4, 2), strict=True))
        new_top = torch.maximum(top, scores.amax(-1, keepdim=True))
        p, shrink = (scores - new_top).exp(), (top - new_top).exp()
        top, total, acc = new_top, total * shrink + p.sum(-1, keepdim=True), acc * shrink + p @ vs
    return acc / total


def bad(q, k, v):
    return _kernel(q, k, v, fixed=False)


def ok(q, k, v):
    return _kernel(q, k, v, fixed=True)


def example():
    torch.manual_seed(0)
    q, k, v = (2 * torch.rand(4, length, 64) - 1 for length in (8, 128, 128))
    return q, k.half(), v.half()


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 2e-3)


def trigger():
    assert _right(ok, example())
    q, k, v = example()
    args = q * 1000, k * 1000, v
    assert _right(ok, args)
    assert not _right(bad, args)
