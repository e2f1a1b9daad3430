"""flashinfer-ai/flashinfer#3890: when prefill attention splits the keys, a chunk can end inside a tile. The logits hook
ran on the lanes beyond the end before they were masked, so a variant that dumps its logits wrote stale ones over those
of the next chunk. The attention output was right. The fix skips these lanes.

Chosen: 48 multiprocessors with two blocks each and tiles of 128 queries by 32 keys, which gives the report's 2.1% of
wrong logits. A stale lane holds the previous tile's key, and its store lands last, as the report found it to do.
"""

import torch

from tests.reported.comparing import relative_error

BLOCKS, TILE_Q, TILE_KV = 96, 128, 32


def reference(q, k, v):
    """q, k and v are [tokens, heads, dim]. Returns the output and the scaled logits, [heads, queries, keys]."""
    logits = torch.einsum("mhd,nhd->hmn", q.float(), k.float()) * q.shape[2] ** -0.5
    return torch.einsum("hmn,nhd->mhd", logits.softmax(-1), v.float()).to(q.dtype), logits


def _kernel(q, k, v, fixed):
    (queries, heads, dim), keys, dtype = q.shape, len(k), q.dtype
    assert k.shape == v.shape == (keys, heads, dim) and keys > 0 and queries > 0
    q, k, v = (t.float().transpose(0, 1) for t in (q, k, v))
    most = BLOCKS // (heads * -(-queries // TILE_Q))
    chunks = -(-keys // max(-(-keys // most), 256)) if most else 1
    size = -(-keys // chunks)
    dump, outs, sums = torch.zeros(heads, queries, keys), [], []
    for start in reversed(range(0, keys, size)):
        end = min(start + size, keys)
        lanes = torch.arange(start, min(start + -(-(end - start) // TILE_KV) * TILE_KV, keys))
        logits = q @ k[:, torch.where(lanes < end, lanes, lanes - TILE_KV)].mT * dim**-0.5
        stored = end - start if fixed else len(lanes)
        dump[..., start : start + stored] = logits[..., :stored]
        logits = logits[..., : end - start]
        outs.append(logits.softmax(-1) @ v[:, start:end])
        sums.append(logits.logsumexp(-1, keepdim=True))
    out = (torch.stack(sums).softmax(0) * torch.stack(outs)).sum(0)
    return out.transpose(0, 1).contiguous().to(dtype), dump


def bad(q, k, v):
    return _kernel(q, k, v, False)


def ok(q, k, v):
    return _kernel(q, k, v, True)


def _inputs(queries, keys, heads):
    torch.manual_seed(0)
    return tuple(torch.randn(tokens, heads, 64).half() for tokens in (queries, keys, keys))


def example():
    return _inputs(32, 128, 4)


def trigger():
    split = _inputs(16, 1023, 32)
    for args in (example(), split):
        assert relative_error(ok(*args), reference(*args)) < 2e-3
    assert relative_error(bad(*split), reference(*split)) > 0.05
