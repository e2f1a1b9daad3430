"""vllm-project/vllm#34570: paged decode attention on ROCm returned unwritten output for heads narrower than 64. The
kernel shares the value columns among four warps, 16 columns at a time, and gets its trip count by integer division.
For a head of 32 the count is zero, so probabilities are never multiplied by values. Such heads now take another kernel.

Chosen: the cache layout and the shapes; zeros stand in for unwritten memory; head sizes are limited to 32, 64, 128 and
256. The sliding-window rerouting in the same change is left out. Rests on the report's text alone.
"""

import torch

from tests.reported.comparing import relative_error

WARPS, COLUMNS = 4, 16


def reference(q, k_cache, v_cache, block_tables, seq_lens):
    group = q.shape[1] // k_cache.shape[2]
    rows = []
    for i, n in enumerate(seq_lens.tolist()):
        pages = block_tables[i, : -(-n // k_cache.shape[1])].long()
        k, v = (c[pages].flatten(0, 1)[:n].float().repeat_interleave(group, 1) for c in (k_cache, v_cache))
        p = (torch.einsum("hd,nhd->hn", q[i].float(), k) * q.shape[2] ** -0.5).softmax(-1)
        rows.append(torch.einsum("hn,nhd->hd", p, v))
    return torch.stack(rows).to(q.dtype)


def _decode(q, k_cache, v_cache, block_tables, seq_lens, fixed):
    batch, heads, dim = q.shape
    blocks, page, kv_heads, _ = k_cache.shape
    assert dim in (32, 64, 128, 256) and k_cache.shape == v_cache.shape and k_cache.shape[3] == dim
    assert heads % kv_heads == 0 and q.dtype == k_cache.dtype == v_cache.dtype
    assert seq_lens.shape == (batch,) and block_tables.shape[0] == batch
    assert ((seq_lens >= 1) & (seq_lens <= block_tables.shape[1] * page)).all()
    if fixed and dim < WARPS * COLUMNS:
        tiles = [slice(0, dim)]
    else:
        tiles = [slice(t * COLUMNS, (t + 1) * COLUMNS) for t in range(dim // COLUMNS // WARPS * WARPS)]
    kv_head = torch.arange(heads) // (heads // kv_heads)
    out = torch.zeros(batch, heads, dim, dtype=q.dtype)
    for i, n in enumerate(seq_lens.tolist()):
        token = torch.arange(n)
        block = block_tables[i, token // page].long()
        assert ((block >= 0) & (block < blocks)).all()
        k = k_cache[block, token % page][:, kv_head].float()
        v = v_cache[block, token % page][:, kv_head].float()
        scores = (k * (q[i].float() * dim**-0.5)).sum(-1)
        p = (scores - scores.amax(0)).exp()
        p = p / p.sum(0)
        for tile in tiles:
            out[i, :, tile] = (p[..., None] * v[..., tile]).sum(0).to(q.dtype)
    return out


def bad(q, k_cache, v_cache, block_tables, seq_lens):
    return _decode(q, k_cache, v_cache, block_tables, seq_lens, False)


def ok(q, k_cache, v_cache, block_tables, seq_lens):
    return _decode(q, k_cache, v_cache, block_tables, seq_lens, True)


def _inputs(dim):
    torch.manual_seed(0)
    q = torch.randn(3, 8, dim).bfloat16()
    k_cache, v_cache = (torch.randn(16, 16, 2, dim).bfloat16() for _ in range(2))
    return q, k_cache, v_cache, torch.randperm(16)[:12].view(3, 4).int(), torch.tensor([50, 17, 64]).int()


def example():
    return _inputs(128)


def trigger():
    assert relative_error(ok(*example()), reference(*example())) < 1e-2
    args = _inputs(32)
    assert relative_error(ok(*args), reference(*args)) < 1e-2
    assert relative_error(bad(*args), reference(*args)) > 0.5
