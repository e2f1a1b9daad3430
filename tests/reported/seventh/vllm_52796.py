"""vllm-project/vllm#52796: prefill with a cached prefix attends to the prefix and to the new tokens apart, and merges
the two by their log-sum-exp. The attention kernel gives it in base 2 and the merge takes it as a natural logarithm,
so the parts get wrong weights.

Chosen: one request, heads first; the prefix is the keys that come before the queries, and is a single chunk; fp32
partial results.
"""

import math

import torch

from tests.reported.comparing import outputs_agree


def reference(q, k, v):
    n, m = q.shape[1], k.shape[1]
    future = torch.ones(n, m, dtype=torch.bool).triu(m - n + 1)
    return (q @ k.mT * q.shape[-1] ** -0.5).masked_fill(future, -torch.inf).softmax(-1) @ v


def _attend(q, k, v, causal):
    s = q.float() @ k.float().mT * (q.shape[-1] ** -0.5 * math.log2(math.e))
    if causal:
        s = s.masked_fill(torch.ones(s.shape[1:], dtype=torch.bool).triu(1), -torch.inf)
    top = s.amax(-1, keepdim=True)
    p = (s - top).exp2()
    total = p.sum(-1, keepdim=True)
    return p @ v.float() / total, top + total.log2()


def _kernel(q, k, v, fixed):
    cached = k.shape[1] - q.shape[1]
    assert cached >= 0 and k.shape[:2] == v.shape[:2] and len(q) == len(k)
    out, lse = _attend(q, k[:, cached:], v[:, cached:], causal=True)
    if cached:
        old, old_lse = _attend(q, k[:, :cached], v[:, :cached], causal=False)
        top, unit = torch.maximum(lse, old_lse), math.log(2) if fixed else 1.0
        a, b = ((lse - top) * unit).exp(), ((old_lse - top) * unit).exp()
        out = (out * a + old * b) / (a + b)
    return out.to(q.dtype)


def bad(q, k, v):
    return _kernel(q, k, v, fixed=False)


def ok(q, k, v):
    return _kernel(q, k, v, fixed=True)


def example():
    torch.manual_seed(0)
    return tuple(torch.randn(4, n, 64).bfloat16() for n in (32, 128, 128))


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-2, atol=2e-3)


def trigger():
    assert _right(ok, example())
    args = tuple(torch.randn(2, n, 64).bfloat16() for n in (64, 1088, 1088))
    assert _right(ok, args)
    assert not _right(bad, args)
