"""vllm-project/vllm#47305: the Triton paged decode kernel loaded the whole of a sequence's last block and masked only
the scores. The slots past the sequence's end got weight zero, but a NaN left there by an earlier owner of the block,
times zero, is still NaN. The fix masks the loads too.

Chosen: of the two kernels in the report, the decode one; bf16; the cache's layout; one softmax over all of a sequence's
blocks. Rests on the report's text alone.
"""

import torch

from tests.reported.comparing import relative_error


def reference(q, k_cache, v_cache, block_table, seq_lens):
    out, group = [], q.shape[1] // k_cache.shape[1]
    for query, pages, n in zip(q, block_table.long(), seq_lens.tolist(), strict=True):
        pages = pages[: -(-n // k_cache.shape[2])]
        k, v = (c[pages].transpose(0, 1).flatten(1, 2)[:, :n].repeat_interleave(group, 0) for c in (k_cache, v_cache))
        p = (torch.einsum("hd,htd->ht", query.float(), k.float()) * q.shape[2] ** -0.5).softmax(-1)
        out.append(torch.einsum("ht,htd->hd", p, v.float()))
    return torch.stack(out).to(q.dtype)


def _kernel(q, k_cache, v_cache, block_table, seq_lens, fixed):
    batch, heads, dim = q.shape
    pages, kv_heads, page, _ = k_cache.shape
    assert k_cache.shape == v_cache.shape == (pages, kv_heads, page, dim) and heads % kv_heads == 0
    assert q.dtype == k_cache.dtype == v_cache.dtype and seq_lens.shape == (batch,) and len(block_table) == batch
    assert (seq_lens > 0).all() and (seq_lens <= block_table.shape[1] * page).all()
    out = torch.empty(batch, heads, dim, dtype=q.dtype)
    for b, n in enumerate(seq_lens.tolist()):
        ids = block_table[b, : -(-n // page)].long()
        assert (ids >= 0).all() and (ids < pages).all()
        k, v = (c[ids].transpose(0, 1).flatten(1, 2).float() for c in (k_cache, v_cache))
        live = torch.arange(k.shape[1]) < n
        if fixed:
            k, v = k.where(live[:, None], 0), v.where(live[:, None], 0)
        scores = q[b].float().reshape(kv_heads, -1, dim) @ k.mT * dim**-0.5
        scores = scores.masked_fill(~live, -torch.inf)
        p = (scores - scores.amax(-1, keepdim=True)).exp()
        out[b] = (p @ v / p.sum(-1, keepdim=True)).flatten(0, 1)
    return out


def bad(q, k_cache, v_cache, block_table, seq_lens):
    return _kernel(q, k_cache, v_cache, block_table, seq_lens, False)


def ok(q, k_cache, v_cache, block_table, seq_lens):
    return _kernel(q, k_cache, v_cache, block_table, seq_lens, True)


def example():
    torch.manual_seed(0)
    k_cache, v_cache = (torch.randn(16, 2, 16, 64).bfloat16() for _ in range(2))
    block_table = torch.randperm(16).view(4, 4).int()
    return torch.randn(4, 8, 64).bfloat16(), k_cache, v_cache, block_table, torch.tensor([37, 64, 5, 50]).int()


def trigger():
    stale = example()
    stale[2][stale[3][0, 2], :, 5:] = torch.nan
    for args in (example(), stale):
        assert relative_error(ok(*args), reference(*args)) < 0.01
    assert bad(*stale)[0].isnan().all()
