"""vllm-project/vllm#53856: ROCm's paged attention masks the scores of the slots past a sequence's end, but still loads
their values from the last block. A NaN in such an unwritten slot, times a probability of zero, makes the output NaN.

Chosen: bf16; a cache laid out as block, slot, head, channel; one partition.
"""

import torch

from tests.reported.comparing import outputs_agree


def reference(q, k_cache, v_cache, tables, lengths):
    out, group = [], q.shape[1] // k_cache.shape[2]
    for query, table, length in zip(q, tables, lengths.tolist(), strict=True):
        k, v = (c[table].flatten(0, 1)[:length].repeat_interleave(group, 1) for c in (k_cache, v_cache))
        p = (torch.einsum("hd,thd->ht", query, k) * q.shape[-1] ** -0.5).softmax(-1)
        out.append(torch.einsum("ht,thd->hd", p, v))
    return torch.stack(out)


def _kernel(q, k_cache, v_cache, tables, lengths, fixed):
    assert q.ndim == 3 and k_cache.ndim == 4 and k_cache.shape == v_cache.shape
    blocks, page, kv_heads, size = k_cache.shape
    assert q.shape[2] == size and q.shape[1] % kv_heads == 0 and len(tables) == len(lengths) == len(q) > 0
    assert ((tables >= 0) & (tables < blocks)).all() and ((lengths > 0) & (lengths <= tables.shape[1] * page)).all()
    out = []
    for query, table, length in zip(q.float(), tables, lengths.tolist(), strict=True):
        k, v = (c[table[: -(-length // page)]].flatten(0, 1).transpose(0, 1).float() for c in (k_cache, v_cache))
        unwritten = torch.arange(k.shape[1]) >= length
        scores = (query.reshape(kv_heads, -1, size) @ k.mT * size**-0.5).masked_fill(unwritten, -torch.inf)
        if fixed:
            v = v.masked_fill(unwritten[:, None], 0)
        out.append((scores.softmax(-1) @ v).flatten(0, 1))
    return torch.stack(out).to(q.dtype)


def bad(q, k_cache, v_cache, tables, lengths):
    return _kernel(q, k_cache, v_cache, tables, lengths, fixed=False)


def ok(q, k_cache, v_cache, tables, lengths):
    return _kernel(q, k_cache, v_cache, tables, lengths, fixed=True)


def example():
    torch.manual_seed(0)
    tensors = (torch.randn(shape).bfloat16() for shape in ((2, 8, 64), (8, 16, 2, 64), (8, 16, 2, 64)))
    return *tensors, torch.randperm(8).view(2, 4).int(), torch.tensor([53, 18], dtype=torch.int32)


def trigger():
    _, _, v_cache, tables, _ = args = example()
    assert outputs_agree(reference, ok, args, 1e-2)
    v_cache[tables[1, 1], 2:] = torch.nan
    assert outputs_agree(reference, ok, args, 1e-2)
    assert not outputs_agree(reference, bad, args, 1e-2)
