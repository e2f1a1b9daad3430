"""vllm-project/vllm#4128: the prefix prefill kernel used the head size as the width of its tiles. Triton tiles are
powers of two, so a model with heads of 80 or 96 could not run. The fix rounds the tile up and masks the extra lanes.

Chosen: one sequence, as many KV heads as query heads, a cache of [pages, page, heads, size], tiles of 16 keys; the
failed launch is a ValueError. Rests on the report's text alone.
"""

import torch
import torch.nn.functional as F

from tests.reported.comparing import raises_a, relative_error


def reference(q, k, v, k_cache, v_cache, block_table, context_len):
    keys = torch.cat([k_cache[block_table].flatten(0, 1)[:context_len], k]).float()
    values = torch.cat([v_cache[block_table].flatten(0, 1)[:context_len], v]).float()
    scores = torch.einsum("qhd,khd->hqk", q.float(), keys) * q.shape[-1] ** -0.5
    future = torch.arange(len(keys)) > context_len + torch.arange(len(q))[:, None]
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(future, -torch.inf).softmax(-1), values).to(q.dtype)


def _kernel(q, k, v, k_cache, v_cache, block_table, context_len, fixed):
    (n, heads, size), page = q.shape, k_cache.shape[1]
    assert q.shape == k.shape == v.shape and 0 <= context_len <= len(block_table) * page
    width = 1 << (size - 1).bit_length() if fixed else size
    if width & (width - 1):
        raise ValueError("a tile's width must be a power of two")
    at = torch.arange(context_len)
    slot = block_table[at // page], at % page
    tiles = (q, torch.cat([k_cache[slot], k]), torch.cat([v_cache[slot], v]))
    rows, keys, values = (F.pad(t.float(), (0, width - size)).transpose(0, 1) for t in tiles)
    top, total, acc = torch.full((heads, n, 1), -torch.inf), torch.zeros(heads, n, 1), torch.zeros_like(rows)
    for start in range(0, context_len + n, 16):
        s = rows @ keys[:, start : start + 16].mT * size**-0.5
        s = s.masked_fill(start + torch.arange(s.shape[-1]) > context_len + torch.arange(n)[:, None], -torch.inf)
        new = torch.maximum(top, s.amax(-1, keepdim=True))
        p, keep = (s - new).exp(), (top - new).exp()
        top, total, acc = new, total * keep + p.sum(-1, keepdim=True), acc * keep + p @ values[:, start : start + 16]
    return (acc / total)[..., :size].transpose(0, 1).to(q.dtype)


def bad(q, k, v, k_cache, v_cache, block_table, context_len):
    return _kernel(q, k, v, k_cache, v_cache, block_table, context_len, False)


def ok(q, k, v, k_cache, v_cache, block_table, context_len):
    return _kernel(q, k, v, k_cache, v_cache, block_table, context_len, True)


def _inputs(size):
    torch.manual_seed(0)
    return (
        *(torch.randn(n, 4, size) for n in (24, 24, 24)),
        *(torch.randn(6, 16, 4, size) for _ in "kv"),
        torch.tensor([4, 1, 3]),
        40,
    )


def example():
    return _inputs(64)


def trigger():
    for args in (example(), _inputs(80)):
        assert relative_error(ok(*args), reference(*args)) < 1e-5
    assert raises_a(ValueError, bad, *_inputs(80))
