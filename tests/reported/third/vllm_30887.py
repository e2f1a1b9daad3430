"""vllm-project/vllm#30887: the first tile of a sliding window is loaded whole, and only the scores of the positions
before the window are masked. Their V rows may lie in a freed page, and a zero weight times NaN is NaN.

Chosen: decode only, tiles of 32 positions, and NaN as the contents of the freed page.
"""

import torch

from tests.reported.comparing import outputs_agree

TILE = 32


def reference(q, k_cache, v_cache, block_tables, seq_lens, window):
    page = k_cache.shape[1]
    out = []
    for b, length in enumerate(seq_lens.tolist()):
        pos = torch.arange(max(0, length - window), length)
        pages = block_tables[b, pos // page].long()
        k, v = k_cache[pages, pos % page], v_cache[pages, pos % page]
        p = (torch.einsum("hd,nhd->hn", q[b], k) * q.shape[-1] ** -0.5).softmax(-1)
        out.append(torch.einsum("hn,nhd->hd", p, v))
    return torch.stack(out)


def _kernel(q, k_cache, v_cache, block_tables, seq_lens, window, fixed):
    batch, heads, dim = q.shape
    page = k_cache.shape[1]
    out = torch.empty(batch, heads, dim, dtype=q.dtype)
    for b, length in enumerate(seq_lens.tolist()):
        assert length > 0 and window > 0
        first = max(0, length - window)
        top, total, acc = torch.full((heads, 1), -torch.inf), torch.zeros(heads, 1), torch.zeros(heads, dim)
        for start in range(first // TILE * TILE, length, TILE):
            pos = torch.arange(start, min(start + TILE, length))
            pages = block_tables[b, pos // page].long()
            k, v = k_cache[pages, pos % page].float(), v_cache[pages, pos % page].float()
            s = torch.einsum("hd,nhd->hn", q[b].float(), k) * dim**-0.5
            s = torch.where(pos >= first, s, -torch.inf)
            if fixed:
                v = torch.where((pos >= first)[:, None, None], v, 0.0)
            new_top = torch.maximum(top, s.amax(-1, keepdim=True))
            p, alpha = (s - new_top).exp(), (top - new_top).exp()
            total = total * alpha + p.sum(-1, keepdim=True)
            acc = acc * alpha + torch.einsum("hn,nhd->hd", p, v)
            top = new_top
        out[b] = acc / total
    return out


def bad(q, k_cache, v_cache, block_tables, seq_lens, window):
    return _kernel(q, k_cache, v_cache, block_tables, seq_lens, window, fixed=False)


def ok(q, k_cache, v_cache, block_tables, seq_lens, window):
    return _kernel(q, k_cache, v_cache, block_tables, seq_lens, window, fixed=True)


def example():
    torch.manual_seed(0)
    q = torch.randn(2, 4, 64, dtype=torch.bfloat16)
    k_cache, v_cache = (torch.randn(16, 16, 4, 64, dtype=torch.bfloat16) for _ in range(2))
    return q, k_cache, v_cache, torch.randperm(16).int().view(2, 8), torch.tensor([128, 96], dtype=torch.int32), 64


def trigger():
    args = example()
    assert outputs_agree(reference, ok, args, 1e-2)
    _, _, v_cache, block_tables, seq_lens, _ = args
    seq_lens[1] = 84
    v_cache[block_tables[1, 0]] = torch.nan
    assert not outputs_agree(reference, bad, args, 1e-2)
    assert outputs_agree(reference, ok, args, 1e-2)
