"""ggml-org/llama.cpp#17746: flash attention sums the weighted values in FP16 and divides by the sum of the weights only
at the end. Many keys of similar score with large values overflow that sum, though their average is in range.

Chosen: no mask; tiles of 64 keys, after each of which the sum is rounded; the fixed twin sums in fp32, which the
report names as a remedy but passes over for a shift of the range.
"""

import torch

from tests.reported.comparing import outputs_agree

TILE = 64


def reference(q, k, v):
    return (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v


def _kernel(q, k, v, fixed):
    assert q.ndim == 3 and k.shape == v.shape and q.shape[::2] == k.shape[::2] and k.numel() > 0
    assert q.dtype == k.dtype == v.dtype == torch.float16
    queries = q.float() * q.shape[-1] ** -0.5
    top, total = torch.full((*q.shape[:2], 1), -torch.inf), 0
    acc = torch.zeros(q.shape, dtype=torch.float32 if fixed else torch.float16)
    for kt, vt in zip(k.float().split(TILE, 1), v.float().split(TILE, 1), strict=True):
        scores = queries @ kt.mT
        new_top = torch.maximum(top, scores.amax(-1, keepdim=True))
        keep, p, top = (top - new_top).exp(), (scores - new_top).exp(), new_top
        total = total * keep + p.sum(-1, keepdim=True)
        acc = (acc.float() * keep + p @ vt).to(acc.dtype)
    return (acc.float() / total).half()


def bad(q, k, v):
    return _kernel(q, k, v, fixed=False)


def ok(q, k, v):
    return _kernel(q, k, v, fixed=True)


def example():
    torch.manual_seed(0)
    return tuple(torch.randn(4, length, 64).half() for length in (8, 256, 256))


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 2e-3)


def trigger():
    assert _right(ok, example())
    q, k, v = (torch.randn(2, length, 64).half() for length in (4, 2048, 2048))
    v[..., 5] += 100
    args = q * 0.1, k, v
    assert _right(ok, args)
    assert not _right(bad, args)
