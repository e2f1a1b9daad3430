"""vllm-project/vllm#39810: the ROCm Triton decode walks pages whose size is no power of two in tiles of 32. When the
page size is a multiple of 16 only, the last tile can reach into a page that the sequence does not own. NaN left there
by graph capture is loaded and multiplied by a zero weight.

Chosen: the unmasked load of V as the route of the NaN (from the source), and a plain cache layout. The report's fix
keeps pages to multiples of 32; `ok` masks the load, so that it is right for every page size.
"""

import torch

from tests.reported.comparing import outputs_agree


def reference(q, k_cache, v_cache, table, lengths, scale):
    wide = torch.promote_types(q.dtype, torch.float32)
    page, group, out = k_cache.shape[1], q.shape[1] // k_cache.shape[2], []
    for query, pages, n in zip(q.to(wide), table.long(), lengths.tolist(), strict=True):
        at = torch.arange(n)
        k, v = (c[pages[at // page], at % page].to(wide).repeat_interleave(group, 1) for c in (k_cache, v_cache))
        out.append(torch.einsum("ht,thd->hd", (torch.einsum("hd,thd->ht", query, k) * scale).softmax(-1), v))
    return torch.stack(out).to(q.dtype)


def _kernel(q, k_cache, v_cache, table, lengths, scale, fixed):
    assert q.ndim == 3 and q.numel() > 0 and k_cache.ndim == 4 and k_cache.shape == v_cache.shape
    assert q.dtype == k_cache.dtype == v_cache.dtype and q.dtype in (torch.float16, torch.bfloat16, torch.float32)
    blocks, page, kv_heads, dim = k_cache.shape
    assert page % 16 == 0 and q.shape[2] == dim and q.shape[1] % kv_heads == 0
    assert table.ndim == 2 and len(table) == len(q) and lengths.shape == (len(q),)
    assert table.min() >= 0 and table.max() < blocks and lengths.min() > 0 and lengths.max() <= table.shape[1] * page
    tile = min(page, 128) if page & (page - 1) == 0 else 32
    entries, out = table.flatten().long(), []
    for seq, n in enumerate(lengths.tolist()):
        at = torch.arange(n + -n % tile)
        pages = entries[(seq * table.shape[1] + at // page).clamp(max=len(entries) - 1)]
        k, v = k_cache[pages, at % page].float(), v_cache[pages, at % page].float()
        if fixed:
            v[n:] = 0
        scores = torch.einsum("hgd,thd->hgt", q[seq].float().reshape(kv_heads, -1, dim), k) * scale
        scores[..., n:] = -torch.inf
        p = (scores - scores.amax(-1, keepdim=True)).exp()
        acc = torch.einsum("hgt,thd->hgd", p.to(q.dtype).float(), v)
        out.append((acc / p.sum(-1, keepdim=True)).flatten(0, 1))
    return torch.stack(out).to(q.dtype)


def bad(q, k_cache, v_cache, table, lengths, scale):
    return _kernel(q, k_cache, v_cache, table, lengths, scale, fixed=False)


def ok(q, k_cache, v_cache, table, lengths, scale):
    return _kernel(q, k_cache, v_cache, table, lengths, scale, fixed=True)


def example():
    torch.manual_seed(0)
    k_cache, v_cache = (torch.randn(16, 16, 2, 64).half() for _ in range(2))
    table, lengths = torch.randperm(16)[:12].reshape(3, 4).int(), torch.tensor([23, 64, 41], dtype=torch.int32)
    return torch.randn(3, 8, 64).half(), k_cache, v_cache, table, lengths, 0.125


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-2, atol=2e-3)


def trigger():
    assert _right(ok, example())
    k_cache, v_cache = (torch.randn(2, 528, 2, 64).half() for _ in range(2))
    k_cache[0] = v_cache[0] = torch.nan
    table, lengths = torch.tensor([[1, 0]], dtype=torch.int32), torch.tensor([520], dtype=torch.int32)
    args = torch.randn(1, 8, 64).half(), k_cache, v_cache, table, lengths, 0.125
    assert _right(ok, args)
    assert not _right(bad, args)
