"""flashinfer-ai/flashinfer#3717: the paged decode kernel masked its last tile of 256 keys only in causal mode. Without
the causal mask, the lanes past the end of the sequence entered the softmax's denominator and shrank the output.

Chosen: those lanes load zeros for both K and V; a cache of [pages, page, heads, size]; no split of the keys; causal is
the default, and the example keeps it.
"""

import torch

from tests.reported.comparing import relative_error


def reference(q, k_cache, v_cache, page_table, seq_lens, causal=True):
    out, (_, n, heads, size) = torch.empty_like(q), q.shape
    for i, length in enumerate(seq_lens.tolist()):
        k, v = (t[page_table[i]].flatten(0, 1)[:length].float() for t in (k_cache, v_cache))
        k, v = (t.repeat_interleave(heads // t.shape[1], 1) for t in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q[i].float(), k) * size**-0.5
        if causal:
            scores = scores.masked_fill(torch.arange(length) > torch.arange(length - n, length)[:, None], -torch.inf)
        out[i] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), v)
    return out


def _kernel(q, k_cache, v_cache, page_table, seq_lens, causal, fixed):
    (_, n, heads, size), (_, page, kv_heads, _) = q.shape, k_cache.shape
    assert heads % kv_heads == 0 and (seq_lens >= (n if causal else 1)).all()
    assert (seq_lens <= page_table.shape[1] * page).all()
    lane, length = torch.arange(-(-int(seq_lens.max()) // 256) * 256), seq_lens[:, None]
    live = lane < length
    at = lane.where(live, 0)
    k, v = (t[page_table.gather(1, at // page), at % page].float() for t in (k_cache, v_cache))
    k, v = (t.where(live[..., None, None], 0) for t in (k, v))
    s = torch.einsum("bqhgd,bkhd->bhgqk", q.float().unflatten(2, (kv_heads, -1)), k) * size**-0.5
    if causal:
        end = length - n + 1 + torch.arange(n)
    else:
        end = length if fixed else (length + 255) // 256 * 256
    p = s.masked_fill(lane >= end[:, None, None, :, None], -torch.inf).softmax(-1)
    return torch.einsum("bhgqk,bkhd->bqhgd", p, v).flatten(2, 3).to(q.dtype)


def bad(q, k_cache, v_cache, page_table, seq_lens, causal=True):
    return _kernel(q, k_cache, v_cache, page_table, seq_lens, causal, False)


def ok(q, k_cache, v_cache, page_table, seq_lens, causal=True):
    return _kernel(q, k_cache, v_cache, page_table, seq_lens, causal, True)


def example():
    torch.manual_seed(0)
    table, lengths = torch.randperm(8).view(2, 4).int(), torch.tensor([64, 40], dtype=torch.int32)
    return torch.randn(2, 1, 8, 64), torch.randn(8, 16, 2, 64), torch.randn(8, 16, 2, 64), table, lengths


def trigger():
    unmasked = (*example(), False)
    for args in (example(), unmasked, (torch.randn(2, 3, 8, 64), *example()[1:])):
        assert relative_error(ok(*args), reference(*args)) < 1e-5
    assert relative_error(bad(*unmasked), reference(*unmasked)) > 0.1
