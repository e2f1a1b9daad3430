"""ROCm/aiter#5654: the FP8 paged attention for 16 query heads per KV head enters its main loop, which takes whole tiles
of 256 tokens with no mask, for contexts of 241 to 255 too. The unused slots of the last page take part, NaN included.

Chosen: the entry test counts whole pages of 16, which gives the reported range. The cache has a plain layout and one
scale each for K and V, and neither q nor the weights are quantised.
"""

import torch

from tests.reported.comparing import outputs_agree

PAGE, TILE, GROUP, DIM = 16, 256, 16, 128


def reference(q, k_cache, v_cache, table, lengths, k_scale, v_scale):
    wide, out = torch.promote_types(q.dtype, torch.float32), []
    keys, values = k_cache.to(wide) * k_scale, v_cache.to(wide) * v_scale
    for query, pages, n in zip(q.to(wide), table.long(), lengths.tolist(), strict=True):
        k, v = (c[pages].flatten(0, 1)[:n] for c in (keys, values))
        scores = torch.einsum("hgd,thd->hgt", query.unflatten(0, (k.shape[1], -1)), k) * q.shape[2] ** -0.5
        out.append(torch.einsum("hgt,thd->hgd", scores.softmax(-1), v).flatten(0, 1))
    return torch.stack(out).to(q.dtype)


def _kernel(q, k_cache, v_cache, table, lengths, k_scale, v_scale, fixed):
    assert q.ndim == 3 and q.numel() > 0 and k_cache.ndim == 4 and k_cache.shape == v_cache.shape
    assert q.dtype == torch.bfloat16 and k_cache.dtype == v_cache.dtype == torch.float8_e4m3fn
    blocks, page, kv_heads, dim = k_cache.shape
    assert (page, dim) == (PAGE, DIM) and q.shape[1:] == (GROUP * kv_heads, DIM)
    assert table.ndim == 2 and len(table) == len(q) and lengths.shape == (len(q),)
    assert table.min() >= 0 and table.max() < blocks and lengths.min() > 0 and lengths.max() <= table.shape[1] * PAGE
    keys, values, out = k_cache.float(), v_cache.float(), []
    for query, pages, n in zip(q.float().unflatten(1, (kv_heads, GROUP)), table.long(), lengths.tolist(), strict=True):
        enters = (n if fixed else n + -n % PAGE) >= TILE
        top = torch.full((kv_heads, GROUP, 1), -torch.inf)
        total, acc = torch.zeros_like(top), torch.zeros_like(query)
        for at in torch.arange(max(n, TILE) if enters else n).split(TILE):
            k, v = keys[pages[at // PAGE], at % PAGE], values[pages[at // PAGE], at % PAGE]
            scores = torch.einsum("hgd,thd->hgt", query, k) * (k_scale * DIM**-0.5)
            new = torch.maximum(top, scores.amax(-1, keepdim=True))
            p, fade, top = (scores - new).exp(), (top - new).exp(), new
            total, acc = total * fade + p.sum(-1, keepdim=True), acc * fade + torch.einsum("hgt,thd->hgd", p, v)
        out.append((acc / total * v_scale).flatten(0, 1))
    return torch.stack(out).to(q.dtype)


def bad(q, k_cache, v_cache, table, lengths, k_scale, v_scale):
    return _kernel(q, k_cache, v_cache, table, lengths, k_scale, v_scale, fixed=False)


def ok(q, k_cache, v_cache, table, lengths, k_scale, v_scale):
    return _kernel(q, k_cache, v_cache, table, lengths, k_scale, v_scale, fixed=True)


def _inputs(length):
    pages = -(-length // PAGE)
    k_cache, v_cache = ((50 * torch.randn(2 * pages, PAGE, 1, DIM)).to(torch.float8_e4m3fn) for _ in range(2))
    table, lengths = torch.randperm(2 * pages).view(2, pages).int(), torch.full((2,), length, dtype=torch.int32)
    return torch.randn(2, GROUP, DIM).bfloat16(), k_cache, v_cache, table, lengths, 0.02, 0.02


def example():
    torch.manual_seed(0)
    return _inputs(128)


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 2e-2, atol=4e-3)


def trigger():
    assert _right(ok, example())
    args = _inputs(245)
    assert _right(ok, args)
    assert not _right(bad, args)
