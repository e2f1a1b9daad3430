"""vllm-project/vllm#53628: prefix attention with a sliding window loaded cached keys and values from outside the window
and masked only the scores. Stale blocks there can hold NaN, and a zero weight times NaN spoiled the output.

Chosen: every request has the same number of new tokens; as many key heads as query heads; the window counts the query
itself; the fixed twin masks the loads that the first query cannot see. Rests on the report's text alone.
"""

import torch

from tests.reported.comparing import relative_error


def reference(q, k, v, k_cache, v_cache, block_table, context_lens, window):
    outs = []
    for i, context in enumerate(context_lens.tolist()):
        first = max(context - window + 1, 0)
        keys = torch.cat([k_cache[block_table[i].long()].flatten(0, 1)[first:context], k[i]]).float()
        values = torch.cat([v_cache[block_table[i].long()].flatten(0, 1)[first:context], v[i]]).float()
        distance = context + torch.arange(q.shape[1])[:, None] - first - torch.arange(len(keys))
        scores = torch.einsum("thd,shd->hts", q[i].float(), keys) * q.shape[-1] ** -0.5
        weights = scores.masked_fill((distance < 0) | (distance >= window), -torch.inf).softmax(-1)
        outs.append(torch.einsum("hts,shd->thd", weights, values))
    return torch.stack(outs).to(q.dtype)


def _kernel(q, k, v, k_cache, v_cache, block_table, context_lens, window, fixed):
    assert window > 0 and q.shape == k.shape == v.shape and k_cache.shape == v_cache.shape
    block, context = k_cache.shape[1], context_lens[:, None].long()
    cached, new = torch.arange(block_table.shape[1] * block), torch.arange(q.shape[1])
    present = cached < context
    load = present & (context - cached < window) if fixed else present
    pages = torch.where(load, block_table[:, cached // block], 0).long()
    keys, values = (
        torch.cat([torch.where(load[..., None, None], cache[pages, cached % block], 0), fresh], 1).float()
        for cache, fresh in ((k_cache, k), (v_cache, v))
    )
    position = torch.cat([torch.where(present, cached, -window), context + new], 1)
    distance = (context + new)[:, None, :, None] - position[:, None, None]
    scores = torch.einsum("bthd,bshd->bhts", q.float(), keys) * q.shape[-1] ** -0.5
    weights = torch.where((distance >= 0) & (distance < window), scores, -torch.inf).softmax(-1)
    return torch.einsum("bhts,bshd->bthd", weights, values).to(q.dtype)


def bad(q, k, v, k_cache, v_cache, block_table, context_lens, window):
    return _kernel(q, k, v, k_cache, v_cache, block_table, context_lens, window, False)


def ok(q, k, v, k_cache, v_cache, block_table, context_lens, window):
    return _kernel(q, k, v, k_cache, v_cache, block_table, context_lens, window, True)


def example():
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, 8, 4, 32).half() for _ in range(3))
    k_cache, v_cache = (torch.randn(12, 16, 4, 32).half() for _ in range(2))
    table = torch.randperm(12)[:8].reshape(2, 4).int()
    return q, k, v, k_cache, v_cache, table, torch.tensor([60, 37], dtype=torch.int32), 32


def trigger():
    args = example()
    assert relative_error(ok(*args), reference(*args)) < 2e-3
    args[3][args[5][0, 0]] = args[4][args[5][0, 0]] = torch.nan
    assert relative_error(ok(*args), reference(*args)) < 2e-3
    assert bad(*args).isnan().any()
