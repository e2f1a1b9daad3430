"""flashinfer-ai/flashinfer#3779: the TensorRT-LLM ragged prefill has no case for a request with queries but no keys.
Its output and log-sum-exp are undefined there, where a later merge needs zero and minus infinity.

Chosen: only this fault of the report's two, as the other needs gigabytes; no causal mask; natural logarithms; the
undefined rows are not written, and hold ones.
"""

from itertools import pairwise

import torch

from tests.reported.comparing import outputs_agree


def reference(q, k, v, q_indptr, kv_indptr):
    out, lse = [], []
    for (a, b), (c, d) in zip(pairwise(q_indptr.tolist()), pairwise(kv_indptr.tolist()), strict=True):
        scores = torch.einsum("qhd,khd->qhk", q[a:b], k[c:d]) * q.shape[-1] ** -0.5
        out.append(torch.einsum("qhk,khd->qhd", scores.softmax(-1), v[c:d]))
        lse.append(scores.logsumexp(-1))
    return torch.cat(out), torch.cat(lse)


def _kernel(q, k, v, q_indptr, kv_indptr, fixed):
    assert q.ndim == k.ndim == v.ndim == 3 and q.shape[1:] == k.shape[1:] and k.shape[:2] == v.shape[:2]
    assert q_indptr.shape == kv_indptr.shape and len(q_indptr) > 1 and q.shape[2] > 0
    for indptr, x in ((q_indptr, q), (kv_indptr, k)):
        assert indptr[0] == 0 and indptr[-1] == len(x) and (indptr.diff() >= 0).all()
    out, lse = q.new_ones(*q.shape[:2], v.shape[2]), torch.ones(q.shape[:2])
    q, k, v = (x.float().transpose(0, 1) for x in (q, k, v))
    for (a, b), (c, d) in zip(pairwise(q_indptr.tolist()), pairwise(kv_indptr.tolist()), strict=True):
        if c < d:
            scores = q[:, a:b] @ k[:, c:d].mT * q.shape[2] ** -0.5
            out[a:b], lse[a:b] = (scores.softmax(-1) @ v[:, c:d]).transpose(0, 1), scores.logsumexp(-1).T
        elif fixed:
            out[a:b], lse[a:b] = 0, -torch.inf
    return out, lse


def bad(q, k, v, q_indptr, kv_indptr):
    return _kernel(q, k, v, q_indptr, kv_indptr, fixed=False)


def ok(q, k, v, q_indptr, kv_indptr):
    return _kernel(q, k, v, q_indptr, kv_indptr, fixed=True)


def example():
    torch.manual_seed(0)
    tensors = (torch.randn(shape).bfloat16() for shape in ((24, 2, 192), (64, 2, 192), (64, 2, 128)))
    return *tensors, torch.tensor([0, 7, 16, 24], dtype=torch.int32), torch.tensor([0, 20, 37, 64], dtype=torch.int32)


def trigger():
    assert outputs_agree(reference, ok, example(), 1e-2)
    args = *example()[:4], torch.tensor([0, 20, 20, 64], dtype=torch.int32)
    assert outputs_agree(reference, ok, args, 1e-2)
    assert not outputs_agree(reference, bad, args, 1e-2)
