"""fla-org/flash-linear-attention#479: the backward of native sparse attention writes one partial query gradient for
each block of value channels, in slabs B * T tokens apart. With packed sequences T has by then been replaced by the
current sequence's length, so later slabs land on other tokens' rows.

Chosen: only the query gradient, with every causal block selected and as many key heads as query heads; blocks of 128
value channels, run in order; rows that are not written are zero.
"""

from itertools import pairwise

import torch

from tests.reported.comparing import outputs_agree

BV = 128


def _probabilities(q, k):
    future = torch.ones(q.shape[1], q.shape[1], dtype=torch.bool).triu(1)
    return (q @ k.mT * q.shape[-1] ** -0.5).masked_fill(future, -torch.inf).softmax(-1)


def reference(q, k, v, do, cu_seqlens):
    dq, wide = torch.zeros_like(q), torch.promote_types(q.dtype, torch.float32)
    for bos, eos in pairwise(cu_seqlens.tolist()):
        qs, ks, vs, dos = (a[bos:eos].transpose(0, 1).to(wide) for a in (q, k, v, do))
        p, dp = _probabilities(qs, ks), dos @ vs.mT
        dq[bos:eos] = (p * (dp - (p * dp).sum(-1, keepdim=True)) @ ks * q.shape[-1] ** -0.5).transpose(0, 1)
    return dq


def _kernel(q, k, v, do, cu_seqlens, fixed):
    assert q.ndim == v.ndim == 3 and q.shape == k.shape and v.shape == do.shape and q.shape[:2] == v.shape[:2]
    assert q.dtype == k.dtype == v.dtype == do.dtype and q.dtype in (torch.float16, torch.bfloat16, torch.float32)
    assert q.numel() > 0 and v.numel() > 0
    assert cu_seqlens[0] == 0 and cu_seqlens[-1] == len(q) and (cu_seqlens.diff() >= 0).all()
    slabs = -(-v.shape[-1] // BV)
    dq = torch.zeros(slabs * len(q), *q.shape[1:])
    for i_v in range(slabs):
        for bos, eos in pairwise(cu_seqlens.tolist()):
            qs, ks, vs, dos = (a[bos:eos].transpose(0, 1).float() for a in (q, k, v, do))
            vs, dos = (a[..., i_v * BV : (i_v + 1) * BV] for a in (vs, dos))
            p = _probabilities(qs, ks)
            ds = p * (dos @ vs.mT - (p @ vs * dos).sum(-1, keepdim=True))
            base = i_v * (len(q) if fixed else eos - bos)
            dq[base + bos : base + eos] = (ds @ ks * q.shape[-1] ** -0.5).transpose(0, 1)
    return dq.view(slabs, *q.shape).sum(0).to(q.dtype)


def bad(q, k, v, do, cu_seqlens):
    return _kernel(q, k, v, do, cu_seqlens, fixed=False)


def ok(q, k, v, do, cu_seqlens):
    return _kernel(q, k, v, do, cu_seqlens, fixed=True)


def example():
    torch.manual_seed(0)
    return *(torch.randn(96, 2, 64) for _ in range(4)), torch.tensor([0, 15, 60, 96], dtype=torch.int32)


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-4)


def trigger():
    assert _right(ok, example())
    q, k, _, _, cu_seqlens = example()
    args = q, k, torch.randn(96, 2, 256), torch.randn(96, 2, 256), cu_seqlens
    assert _right(ok, args)
    assert not _right(bad, args)
