"""vllm-project/vllm#936: paged attention multiplies every slot of a sequence's last value block by its weight, counting
on a zero weight past the context. A NaN left in an unused slot makes the output NaN.

Chosen: both caches are [block, head, slot, dim], with as many key heads as query heads.
"""

import torch

from tests.reported.comparing import output_error


def reference(q, key_cache, value_cache, tables, lengths):
    out, size = [], key_cache.shape[2]
    for query, table, length in zip(q, tables, lengths.tolist()):
        position = torch.arange(length)
        k, v = (cache[table[position // size], :, position % size] for cache in (key_cache, value_cache))
        weights = torch.einsum("hd,khd->hk", query * q.shape[2] ** -0.5, k).softmax(-1)
        out.append(torch.einsum("hk,khd->hd", weights, v))
    return torch.stack(out)


def _kernel(q, key_cache, value_cache, tables, lengths, fixed):
    size = key_cache.shape[2]
    assert q.shape[1] == key_cache.shape[1] and ((lengths > 0) & (lengths <= tables.shape[1] * size)).all()
    out = torch.empty_like(q)
    for i, length in enumerate(lengths.tolist()):
        blocks = tables[i, : -(-length // size)]
        k, v = (cache[blocks].transpose(0, 1).flatten(1, 2).float() for cache in (key_cache, value_cache))
        live = torch.arange(k.shape[1]) < length
        scores = torch.where(live, q[i, :, None].float() @ k.mT * q.shape[2] ** -0.5, -torch.inf)
        weights = (scores - scores.amax(-1, keepdim=True)).exp()
        if fixed:
            v = torch.where(live[:, None], v, 0)
        out[i] = (weights / weights.sum(-1, keepdim=True) @ v)[:, 0]
    return out


def bad(q, key_cache, value_cache, tables, lengths):
    return _kernel(q, key_cache, value_cache, tables, lengths, fixed=False)


def ok(q, key_cache, value_cache, tables, lengths):
    return _kernel(q, key_cache, value_cache, tables, lengths, fixed=True)


def example():
    torch.manual_seed(0)
    floats = torch.randn(4, 4, 64), torch.randn(32, 4, 16, 64), torch.randn(32, 4, 16, 64)
    return *(t.half() for t in floats), torch.randperm(32)[:16].view(4, 4).int(), torch.randint(1, 65, (4,)).int()


def trigger():
    args = _, _, value_cache, tables, lengths = example()
    assert output_error(reference, ok, args) < 1e-3
    assert output_error(reference, bad, args) < 1e-3
    for table, length in zip(tables, lengths.tolist()):
        value_cache[table[(length - 1) // 16], :, (length - 1) % 16 + 1 :] = torch.nan
    assert output_error(reference, ok, args) < 1e-3
    assert bad(*args).isnan().any()
