"""vllm-project/vllm#21133: the TRT-LLM decode attention kernel takes its queries to be packed, and the backend handed
it a query that was not contiguous. The kernel read other memory as queries and accuracy fell. The fix makes the query
contiguous first.

Chosen: bf16, a paged cache with the heads outside the tokens, and a query sliced from a fused QKV projection as the
trigger. The pull request's second change, to a dispatch argument, is left out. Rests on the report's text alone.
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
    q = (q.contiguous() if fixed else q).as_strided(q.shape, (heads * dim, dim, 1))
    out = torch.empty(batch, heads, dim, dtype=q.dtype)
    for b, n in enumerate(seq_lens.tolist()):
        ids = block_table[b, : -(-n // page)].long()
        assert (ids >= 0).all() and (ids < pages).all()
        k, v = (c[ids].transpose(0, 1).flatten(1, 2).float() for c in (k_cache, v_cache))
        live = torch.arange(k.shape[1]) < n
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
    q, *rest = example()
    sliced = (torch.cat([q, torch.randn(4, 4, 64).bfloat16()], 1)[:, :8], *rest)
    for args in (example(), sliced):
        assert relative_error(ok(*args), reference(*args)) < 0.01
    assert relative_error(bad(*sliced), reference(*sliced)) > 0.1
