"""ROCm/aiter#3698: unified attention masks the load of V and the store of the output by the head size of the queries.
When the value heads are narrower, each head reads on into the next value head and writes that surplus over the start
of the next output head.

Chosen: one query token for each sequence; the surplus lands after the next head's own store; reads past the cache give
zero and writes past the output are dropped; value heads may not be wider than query heads.
"""

import torch
import torch.nn.functional as F

from tests.reported.comparing import outputs_agree


def reference(q, k_cache, v_cache, tables, lengths):
    out, group = [], q.shape[1] // k_cache.shape[2]
    for query, table, length in zip(q, tables, lengths.tolist(), strict=True):
        k, v = (c[table].flatten(0, 1)[:length].repeat_interleave(group, 1) for c in (k_cache, v_cache))
        p = (torch.einsum("hd,thd->ht", query, k) * q.shape[-1] ** -0.5).softmax(-1)
        out.append(torch.einsum("ht,thd->hd", p, v))
    return torch.stack(out)


def _kernel(q, k_cache, v_cache, tables, lengths, fixed):
    assert q.ndim == 3 and k_cache.ndim == v_cache.ndim == 4 and k_cache.shape[:3] == v_cache.shape[:3]
    (batch, heads, qk_size), (blocks, page, kv_heads, v_size) = q.shape, v_cache.shape
    assert k_cache.shape[3] == qk_size >= v_size > 0 and heads % kv_heads == 0
    assert len(tables) == len(lengths) == batch > 0 and ((tables >= 0) & (tables < blocks)).all()
    assert ((lengths > 0) & (lengths <= tables.shape[1] * page)).all()
    width, kv_head = v_size if fixed else qk_size, torch.arange(heads) // (heads // kv_heads)
    values = F.pad(v_cache.float().flatten(), (0, width - v_size)).unfold(0, width, v_size)
    results = []
    for query, table, length in zip(q.float(), tables.long(), lengths.tolist(), strict=True):
        t = torch.arange(length)
        rows = (table[t // page] * page + t % page) * kv_heads + kv_head[:, None]
        scores = query[:, None] @ k_cache.flatten(0, 2)[rows].float().mT * qk_size**-0.5
        results += list((scores.softmax(-1) @ values[rows])[:, 0])
    out = q.new_zeros(batch * heads * v_size + width)
    for i in reversed(range(batch * heads)):
        out[i * v_size : i * v_size + width] = results[i]
    return out[:-width].view(batch, heads, v_size).clone()


def bad(q, k_cache, v_cache, tables, lengths):
    return _kernel(q, k_cache, v_cache, tables, lengths, fixed=False)


def ok(q, k_cache, v_cache, tables, lengths):
    return _kernel(q, k_cache, v_cache, tables, lengths, fixed=True)


def _inputs(qk_size, v_size):
    tensors = (torch.randn(shape).bfloat16() for shape in ((2, 8, qk_size), (8, 16, 2, qk_size), (8, 16, 2, v_size)))
    return *tensors, torch.randperm(8).view(2, 4).int(), torch.tensor([53, 18], dtype=torch.int32)


def example():
    torch.manual_seed(0)
    return _inputs(64, 64)


def trigger():
    assert outputs_agree(reference, ok, example(), 1e-2)
    args = _inputs(192, 128)
    assert outputs_agree(reference, ok, args, 1e-2)
    assert not outputs_agree(reference, bad, args, 1e-2)
