"""vllm-project/vllm#44850: the tensor-descriptor path of unified attention loads the last tile of keys and values
without the tile's mask. The unwritten slots get a weight of zero, but zero times a NaN left there is NaN.

Chosen: one query per sequence; a tile is one page of the cache; bf16.
"""

import torch

from tests.reported.comparing import outputs_agree


def reference(q, k_cache, v_cache, table, lengths):
    out = []
    for query, pages, n in zip(q, table.long(), lengths.tolist(), strict=True):
        pages, group = pages[: -(-n // k_cache.shape[1])], q.shape[1] // k_cache.shape[2]
        k, v = (c[pages].flatten(0, 1)[:n].repeat_interleave(group, 1) for c in (k_cache, v_cache))
        weights = (torch.einsum("hd,nhd->hn", query, k) * q.shape[-1] ** -0.5).softmax(-1)
        out.append(torch.einsum("hn,nhd->hd", weights, v))
    return torch.stack(out)


def _kernel(q, k_cache, v_cache, table, lengths, fixed):
    assert q.ndim == 3 and k_cache.ndim == 4 and k_cache.shape == v_cache.shape and table.ndim == 2
    assert q.dtype == k_cache.dtype == v_cache.dtype and len(q) == len(table) == len(lengths) > 0
    count, page, kv_heads, dim = k_cache.shape
    assert q.shape[2] == dim and q.shape[1] % kv_heads == 0
    assert ((lengths > 0) & (lengths <= table.shape[1] * page)).all()
    out = []
    for query, pages, n in zip(q.float(), table.long(), lengths.tolist(), strict=True):
        pages = pages[: -(-n // page)]
        assert ((pages >= 0) & (pages < count)).all()
        k, v = (c[pages].float().flatten(0, 1).transpose(0, 1) for c in (k_cache, v_cache))
        tail = torch.arange(k.shape[1]) >= n
        if fixed:
            k, v = k.masked_fill(tail[:, None], 0), v.masked_fill(tail[:, None], 0)
        scores = query.unflatten(0, (kv_heads, -1)) * dim**-0.5 @ k.mT
        out.append((scores.masked_fill(tail, -torch.inf).softmax(-1) @ v).flatten(0, 1))
    return torch.stack(out).to(q.dtype)


def bad(q, k_cache, v_cache, table, lengths):
    return _kernel(q, k_cache, v_cache, table, lengths, fixed=False)


def ok(q, k_cache, v_cache, table, lengths):
    return _kernel(q, k_cache, v_cache, table, lengths, fixed=True)


def example():
    torch.manual_seed(0)
    k_cache, v_cache = (torch.randn(12, 16, 2, 32).bfloat16() for _ in range(2))
    table, lengths = torch.randperm(12).view(3, 4).int(), torch.tensor([64, 18, 37], dtype=torch.int32)
    return torch.randn(3, 4, 32).bfloat16(), k_cache, v_cache, table, lengths


def trigger():
    assert outputs_agree(reference, ok, example(), 1e-2)
    args = _, k_cache, v_cache, table, _ = example()
    k_cache[table[1, 1], 2:] = v_cache[table[1, 1], 2:] = torch.nan
    assert outputs_agree(reference, ok, args, 1e-2)
    assert not outputs_agree(reference, bad, args, 1e-2)
