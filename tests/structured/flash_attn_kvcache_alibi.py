"""flash_attn_with_kvcache for one decoded token with grouped heads, ALiBi, left padding and cache_batch_idx. The new
key and value are appended in place.
"""

import math

import torch

in_place = ("k_cache", "v_cache")


def reference(q, k_cache, v_cache, k, v, cache_seqlens, cache_leftpad, cache_batch_idx, alibi_slopes):
    rep = q.shape[1] // k.shape[1]
    outs = []
    for b in range(q.shape[0]):
        slot, lo, n = int(cache_batch_idx[b]), int(cache_leftpad[b]), int(cache_seqlens[b])
        k_cache[slot, n], v_cache[slot, n] = k[b], v[b]
        keys = k_cache[slot, lo : n + 1].float().repeat_interleave(rep, 1)
        vals = v_cache[slot, lo : n + 1].float().repeat_interleave(rep, 1)
        s = torch.einsum("hd,thd->ht", q[b].float(), keys) / math.sqrt(q.shape[-1])
        s = s - alibi_slopes[:, None] * (n - torch.arange(lo, n + 1, device=q.device))
        outs.append(torch.einsum("ht,thd->hd", s.softmax(-1), vals))
    return torch.stack(outs).to(q.dtype)


def ok(q, k_cache, v_cache, k, v, cache_seqlens, cache_leftpad, cache_batch_idx, alibi_slopes):
    b, h, d = q.shape
    _, cap, hk, _ = k_cache.shape
    assert h % hk == 0 and d % 8 == 0 and d <= 256 and k_cache.shape[-1] == d
    assert k.shape == v.shape == (b, hk, d) and v_cache.shape == k_cache.shape
    assert q.dtype in (torch.float16, torch.bfloat16)
    assert all(t.dtype == q.dtype and t.stride(-1) == 1 for t in (q, k, v, k_cache, v_cache))
    assert all(t.dtype == torch.int32 and t.shape == (b,) for t in (cache_seqlens, cache_leftpad, cache_batch_idx))
    assert alibi_slopes.shape == (h,) and alibi_slopes.dtype == torch.float32
    slot, last = cache_batch_idx.long(), cache_seqlens.long()
    k_cache[slot, last], v_cache[slot, last] = k, v
    qf = q.float().reshape(b, hk, h // hk, d)
    top = qf.new_full((b, hk, h // hk, 1), -torch.inf)
    total, acc = torch.zeros_like(top), torch.zeros_like(qf)
    for start in reversed(range(0, cap, 64)):
        pos = torch.arange(start, min(start + 64, cap), device=q.device)
        live = (pos >= cache_leftpad[:, None]) & (pos <= last[:, None])
        kt, vt = (
            torch.where(live[..., None, None], c[slot, start : start + 64], 0).float().transpose(1, 2)
            for c in (k_cache, v_cache)
        )
        s = qf @ kt.mT * d**-0.5 - alibi_slopes.reshape(hk, -1, 1) * (last[:, None] - pos)[:, None, None]
        s = s.masked_fill(~live[:, None, None], -torch.inf)
        new = torch.maximum(top, s.amax(-1, keepdim=True))
        base = new.masked_fill(new == -torch.inf, 0)
        p, fix = (s - base).exp(), (top - base).exp()
        total = total * fix + p.sum(-1, keepdim=True)
        acc = acc * fix + p.to(q.dtype).float() @ vt
        top = new
    return (acc / total.masked_fill(total == 0, 1)).reshape(b, h, d).to(q.dtype)


def example():
    torch.manual_seed(0)
    q, kc, vc, k, v = (
        torch.randn(s).half() for s in [(4, 8, 64), (8, 128, 2, 64), (8, 128, 2, 64), (4, 2, 64), (4, 2, 64)]
    )
    return (
        q,
        kc,
        vc,
        k,
        v,
        torch.tensor([100, 17, 64, 127]).int(),
        torch.tensor([0, 5, 32, 70]).int(),
        torch.randperm(8)[:4].int(),
        2.0 ** -torch.arange(1.0, 9.0),
    )
