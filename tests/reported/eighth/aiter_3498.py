"""ROCm/aiter#3498: the split-K decode kernel takes a page of the KV cache to start at page * page size * slot stride,
which is wrong for a cache that keeps each page of keys next to its page of values.

Chosen: the fault is as the fix shows it; one query for each sequence and one split for each page; no sequence is empty;
a read beyond the storage gives its last element.
"""

import torch

from tests.reported.comparing import outputs_agree


def reference(q, k_cache, v_cache, block_table, cache_seqlens):
    rows = []
    for query, pages, length in zip(q, block_table.long(), cache_seqlens.tolist()):
        pages = pages[: -(-length // k_cache.shape[1])]
        group = q.shape[1] // k_cache.shape[2]
        k, v = (c[pages].flatten(0, 1)[:length].repeat_interleave(group, 1) for c in (k_cache, v_cache))
        scores = torch.einsum("hd,thd->ht", query, k) * q.shape[-1] ** -0.5
        rows.append(torch.einsum("ht,thd->hd", scores.softmax(-1), v))
    return torch.stack(rows)


def _page(cache, page, slots, fixed):
    per_page, per_slot, per_head, per_feature = cache.stride()
    base = page * (per_page if fixed else cache.shape[1] * per_slot)
    head, slot, feature = torch.arange(cache.shape[2]), torch.arange(slots), torch.arange(cache.shape[3])
    at = base + head[:, None, None] * per_head + slot[:, None] * per_slot + feature * per_feature
    stored = cache.untyped_storage().nbytes() // cache.element_size() - cache.storage_offset()
    return cache.as_strided((stored,), (1,))[at.clamp(max=stored - 1)].float()


def _kernel(q, k_cache, v_cache, block_table, cache_seqlens, fixed):
    pages, page_size, kv_heads, size = k_cache.shape
    assert k_cache.shape == v_cache.shape and q.shape[2] == size and q.shape[1] % kv_heads == 0
    assert len(q) == len(block_table) == len(cache_seqlens)
    out = torch.empty_like(q)
    for i, length in enumerate(cache_seqlens.tolist()):
        assert 0 < length <= block_table.shape[1] * page_size
        query, partials, lses = q[i].float().unflatten(0, (kv_heads, -1)) * size**-0.5, [], []
        for start, page in zip(range(0, length, page_size), block_table[i].tolist()):
            assert 0 <= page < pages
            k, v = (_page(c, page, min(page_size, length - start), fixed) for c in (k_cache, v_cache))
            scores = query @ k.mT
            partials.append(scores.softmax(-1) @ v)
            lses.append(scores.logsumexp(-1, keepdim=True))
        out[i] = (torch.stack(lses).softmax(0) * torch.stack(partials)).sum(0).flatten(0, 1)
    return out


def bad(q, k_cache, v_cache, block_table, cache_seqlens):
    return _kernel(q, k_cache, v_cache, block_table, cache_seqlens, fixed=False)


def ok(q, k_cache, v_cache, block_table, cache_seqlens):
    return _kernel(q, k_cache, v_cache, block_table, cache_seqlens, fixed=True)


def example():
    torch.manual_seed(0)
    q, k_cache, v_cache = (torch.randn(shape).bfloat16() for shape in ((2, 8, 64), (8, 16, 2, 64), (8, 16, 2, 64)))
    return q, k_cache, v_cache, torch.randperm(8).view(2, 4).int(), torch.tensor([64, 37], dtype=torch.int32)


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-2)


def trigger():
    assert _right(ok, example())
    q, k_cache, v_cache, *rest = example()
    args = (q, *torch.stack([k_cache, v_cache], 1).unbind(1), *rest)
    assert _right(ok, args)
    assert not _right(bad, args)
