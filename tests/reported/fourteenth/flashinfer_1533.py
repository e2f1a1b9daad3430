"""flashinfer-ai/flashinfer#1533: under a causal mask with more queries than keys, the planner of the persistent
attention kernel finds a negative key count for the early query tiles. It makes work for counts of zero and above only,
so those rows keep what the allocation held where they should be zero.

Chosen: one request with dense keys, no split along the keys, and the output alone.
"""

import torch

from tests.reported.comparing import outputs_agree


def reference(q, k, v, causal):
    wide = torch.promote_types(q.dtype, torch.float32)
    keys, values = (a.to(wide).repeat_interleave(q.shape[1] // k.shape[1], 1) for a in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.to(wide), keys) * q.shape[2] ** -0.5
    seen = torch.ones(len(q), len(k), dtype=torch.bool)
    if causal:
        seen = seen.tril(len(k) - len(q))
    probs = scores.masked_fill(~seen, -torch.inf).softmax(-1).masked_fill(~seen, 0)
    return torch.einsum("hqk,khd->qhd", probs, values).to(q.dtype)


def _kernel(q, k, v, causal, fixed):
    assert q.ndim == k.ndim == 3 and k.shape == v.shape and q.shape[2] == k.shape[2] and q.shape[2] in (64, 128, 256)
    assert q.dtype == k.dtype == v.dtype and q.dtype in (torch.float16, torch.bfloat16)
    assert k.shape[1] > 0 and q.shape[1] > 0 and q.shape[1] % k.shape[1] == 0
    (nq, heads, dim), (nk, kv_heads, _) = q.shape, k.shape
    group = heads // kv_heads
    rows = nq * group
    packed = q.float().reshape(nq, kv_heads, group, dim).transpose(0, 1).reshape(kv_heads, rows, dim)
    keys, values = k.float().transpose(0, 1), v.float().transpose(0, 1)
    out = torch.empty(kv_heads, rows, dim, dtype=q.dtype)
    tile = 128 if rows > 16 else 16
    for start in range(0, rows, tile):
        stop, count = min(start + tile, rows), nk
        if causal and stop < rows:
            count = min(nk - nq + -(-stop // group), nk)
        if fixed:
            count = max(count, 0)
        if count < 0:
            continue
        scores = packed[:, start:stop] @ keys[:, :count].mT * dim**-0.5
        last = torch.arange(start, stop)[:, None] // group + nk - nq
        masked = (torch.arange(count) > last) & bool(causal)
        probs = scores.masked_fill(masked, -torch.inf).softmax(-1).masked_fill(masked, 0)
        out[:, start:stop] = probs @ values[:, :count]
    return out.reshape(kv_heads, nq, group, dim).transpose(0, 1).reshape(q.shape)


def bad(q, k, v, causal):
    return _kernel(q, k, v, causal, fixed=False)


def ok(q, k, v, causal):
    return _kernel(q, k, v, causal, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.randn(37, 8, 128).half(), torch.randn(100, 2, 128).half(), torch.randn(100, 2, 128).half(), True


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 2e-3, atol=1e-3)


def trigger():
    assert _right(ok, example())
    args = torch.randn(100, 8, 128).half(), torch.randn(20, 2, 128).half(), torch.randn(20, 2, 128).half(), True
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)  # makes torch.empty hold NaN
    try:
        assert _right(ok, args)
        assert not _right(bad, args)
    finally:
        torch.use_deterministic_algorithms(before)
