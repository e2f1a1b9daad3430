"""ROCm/aiter#294: causal attention leaves the causal test on for the key blocks that need no mask, and there it lacks
the offset between the two lengths. With fewer queries than keys, blocks that a query should see are hidden.

Chosen: tiles of 64 queries and 32 keys, equal head counts, forward only, and no more queries than keys.
"""

import torch

from tests.reported.comparing import output_error

BLOCK_M, BLOCK_N = 64, 32


def reference(q, k, v):
    scores = torch.einsum("bqhd,bkhd->bhqk", q * q.shape[3] ** -0.5, k)
    seen = torch.ones(scores.shape[2:], dtype=torch.bool).tril(k.shape[1] - q.shape[1])
    return torch.einsum("bhqk,bkhd->bqhd", scores.masked_fill(~seen, -torch.inf).softmax(-1), v)


def _kernel(q, k, v, fixed):
    length, kv_length = q.shape[1], k.shape[1]
    assert length <= kv_length and q.shape[2] == k.shape[2]
    qf, kf, vf = (t.float().transpose(1, 2) for t in (q, k, v))
    aligned = length % BLOCK_M == 0 and kv_length % BLOCK_N == 0
    out = []
    for start in range(0, length, BLOCK_M):
        rows = torch.arange(start, min(start + BLOCK_M, length))[:, None]
        blocks = -(-min(kv_length, start + BLOCK_M + kv_length - length) // BLOCK_N)
        full = max(0, blocks - BLOCK_M // BLOCK_N - (not aligned))
        cols = torch.arange(min(kv_length, blocks * BLOCK_N))
        in_full = True if fixed else rows >= cols // BLOCK_N * BLOCK_N
        seen = torch.where(cols < full * BLOCK_N, in_full, rows >= cols + length - kv_length)
        scores = qf[:, :, start : start + BLOCK_M] * q.shape[3] ** -0.5 @ kf[:, :, : len(cols)].mT
        out.append(scores.masked_fill(~seen, -torch.inf).softmax(-1) @ vf[:, :, : len(cols)])
    return torch.cat(out, 2).transpose(1, 2).to(q.dtype)


def bad(q, k, v):
    return _kernel(q, k, v, fixed=False)


def ok(q, k, v):
    return _kernel(q, k, v, fixed=True)


def example():
    torch.manual_seed(0)
    return tuple(torch.randn(2, 128, 4, 32).half() for _ in range(3))


def trigger():
    q, k, v = example()
    assert output_error(reference, ok, (q, k, v)) < 1e-3
    assert output_error(reference, bad, (q, k, v)) < 1e-3
    args = q[:, :64].contiguous(), k, v
    assert output_error(reference, ok, args) < 1e-3
    assert output_error(reference, bad, args) > 0.1
