"""sgl-project/sglang#18659: variable-length flash attention returns NaN for real tokens when the padding behind the
last sequence holds NaN, although the sequence offsets exclude it. The report blames padding that is not kept out of the
softmax or the accumulation.

Chosen: the scores of the padding are masked, but whole tiles of 128 values are loaded, so a zero weight meets a NaN;
causal self-attention; the padding's own output rows are zero.
"""

from itertools import pairwise

import torch

from tests.reported.comparing import outputs_agree

TILE = 128


def reference(q, k, v, cu_seqlens):
    out, wide = torch.zeros_like(q), torch.promote_types(q.dtype, torch.float32)
    for start, end in pairwise(cu_seqlens.tolist()):
        qs, ks, vs = (a[start:end].transpose(0, 1).to(wide) for a in (q, k, v))
        future = torch.ones(end - start, end - start, dtype=torch.bool).triu(1)
        scores = (qs @ ks.mT * q.shape[-1] ** -0.5).masked_fill(future, -torch.inf)
        out[start:end] = (scores.softmax(-1) @ vs).transpose(0, 1)
    return out


def _kernel(q, k, v, cu_seqlens, fixed):
    assert q.ndim == 3 and q.shape == k.shape == v.shape and q.shape[-1] > 0 and q.shape[-1] % 8 == 0
    assert q.dtype == k.dtype == v.dtype and q.dtype in (torch.float16, torch.bfloat16)
    assert cu_seqlens.dtype == torch.int32 and cu_seqlens[0] == 0 and cu_seqlens[-1] <= len(q)
    assert (cu_seqlens.diff() >= 0).all()
    out = torch.zeros_like(q)
    q, k, v = (a.float().transpose(0, 1) for a in (q, k, v))
    for start, end in pairwise(cu_seqlens.tolist()):
        qs = q[:, start:end] * q.shape[-1] ** -0.5
        top, total, acc = torch.full((*qs.shape[:2], 1), -torch.inf), 0, torch.zeros(qs.shape)
        for first in range(start, end, TILE):
            keys = torch.arange(first, min(first + TILE, end if fixed else k.shape[1]))
            scores = (qs @ k[:, keys].mT).masked_fill(keys > torch.arange(start, end)[:, None], -torch.inf)
            new_top = torch.maximum(top, scores.amax(-1, keepdim=True))
            p, shrink = (scores - new_top).exp(), (top - new_top).exp()
            top, total, acc = new_top, total * shrink + p.sum(-1, keepdim=True), acc * shrink + p @ v[:, keys]
        out[start:end] = (acc / total).transpose(0, 1)
    return out


def bad(q, k, v, cu_seqlens):
    return _kernel(q, k, v, cu_seqlens, fixed=False)


def ok(q, k, v, cu_seqlens):
    return _kernel(q, k, v, cu_seqlens, fixed=True)


def example():
    torch.manual_seed(0)
    return *(torch.randn(96, 4, 64).bfloat16() for _ in range(3)), torch.tensor([0, 40, 96], dtype=torch.int32)


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-2)


def trigger():
    assert _right(ok, example())
    q, k, v, _ = example()
    for a in (q, k, v):
        a[93:] = torch.nan
    args = q, k, v, torch.tensor([0, 40, 93], dtype=torch.int32)
    assert _right(ok, args)
    assert not _right(bad, args)
