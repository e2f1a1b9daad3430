"""flashinfer-ai/flashinfer#4382: the kernel that merges the key splits of a multi-token decode has two indexing errors.
It places a request at a multiple of the query length rounded up to whole blocks, though the output is packed; and it
counts the splits from the block's number where the block's last token was meant, so the final split can be left out.

Chosen: dense keys of one length with one KV head, splits of 512 keys, and up to four query tokens a block (the report
has four tokens passing and five failing). Stores past the end of the output are dropped.
"""

import torch

from tests.reported.comparing import outputs_agree

SPLIT, TOKENS = 512, 4


def reference(q, k, v):
    wide = torch.promote_types(q.dtype, torch.float32)
    scores = torch.einsum("bqhd,bkd->bhqk", q.to(wide), k.to(wide)) * q.shape[3] ** -0.5
    seen = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool).tril(k.shape[1] - q.shape[1])
    return torch.einsum("bhqk,bkd->bqhd", scores.masked_fill(~seen, -torch.inf).softmax(-1), v.to(wide)).to(q.dtype)


def _kernel(q, k, v, fixed):
    assert q.ndim == 4 and k.ndim == 3 and k.shape == v.shape
    assert q.dtype == k.dtype == v.dtype and q.dtype in (torch.float16, torch.bfloat16)
    (batch, nq, heads, dim), nk = q.shape, k.shape[1]
    assert k.shape == (batch, nk, dim) and dim in (64, 128, 256, 512) and 1 <= nq <= nk
    token, parts, sums = torch.arange(nq), [], []
    for start in range(0, nk, SPLIT):
        keys, values = k[:, start : start + SPLIT].float(), v[:, start : start + SPLIT].float()
        masked = (start + torch.arange(keys.shape[1]) > (token + nk - nq)[:, None])[:, None]
        scores = (torch.einsum("bqhd,bkd->bqhk", q.float(), keys) * dim**-0.5).masked_fill(masked, -torch.inf)
        parts.append(torch.einsum("bqhk,bkd->bqhd", scores.softmax(-1).masked_fill(masked, 0), values))
        sums.append(scores.logsumexp(-1))
    per_block = min(nq, TOKENS)
    block = token // per_block
    last = ((block + 1) * per_block).clamp_max(nq) - 1 if fixed else block
    unused = torch.arange(len(parts)) * SPLIT >= (nk - (nq - 1 - last))[:, None]
    shares = torch.stack(sums, -1).masked_fill(unused[:, None], -torch.inf).softmax(-1)
    merged = torch.einsum("bqhs,sbqhd->bqhd", shares, torch.stack(parts)).flatten(0, 1)
    pitch = nq if fixed else -(-nq // per_block) * per_block
    rows = (torch.arange(batch)[:, None] * pitch + token).flatten()
    inside = rows < batch * nq
    out = torch.empty(batch * nq, heads, dim, dtype=q.dtype)
    out[rows[inside]] = merged[inside].to(q.dtype)
    return out.view(q.shape)


def bad(q, k, v):
    return _kernel(q, k, v, fixed=False)


def ok(q, k, v):
    return _kernel(q, k, v, fixed=True)


def example():
    torch.manual_seed(0)
    k, v = torch.randn(2, 4, 1024, 128).bfloat16()
    return torch.randn(4, 2, 8, 128).bfloat16(), k, v


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-2, atol=1e-3)


def trigger():
    assert _right(ok, example())
    k, v = torch.randn(2, 1, 514, 128).bfloat16()
    args = torch.randn(1, 4, 8, 128).bfloat16(), k, v
    assert _right(ok, args)
    assert not _right(bad, args)
    args = torch.randn(4, 6, 8, 128).bfloat16(), *example()[1:]
    assert _right(ok, args)
    assert not _right(bad, args)
