"""flashinfer-ai/flashinfer#1029 (for #1018): the Hopper paged prefill skips the copy of V rows past the end of the
sequence and does not zero them. They keep what an earlier kernel left in shared memory; their weight is zero, but zero
times a leftover NaN is NaN.

Chosen: one request, pages of one token, no mask, tiles of 128 keys taken from last to first by one block. Shared memory
is a module-level buffer that starts as zeros and lasts from call to call.
"""

import torch

from tests.reported.comparing import outputs_agree

TILE = 128
_SHARED = {fixed: torch.zeros(TILE * 256, dtype=torch.int16) for fixed in (False, True)}


def reference(q, k_cache, v_cache, indices):
    wide = torch.promote_types(q.dtype, torch.float32)
    group = q.shape[1] // k_cache.shape[1]
    k, v = (a[indices.long()].to(wide).repeat_interleave(group, 1) for a in (k_cache, v_cache))
    probs = (torch.einsum("qhd,khd->hqk", q.to(wide), k) * q.shape[2] ** -0.5).softmax(-1)
    return torch.einsum("hqk,khd->qhd", probs, v).to(q.dtype)


def _kernel(q, k_cache, v_cache, indices, fixed):
    assert q.ndim == k_cache.ndim == 3 and k_cache.shape == v_cache.shape
    assert q.dtype == k_cache.dtype == v_cache.dtype and q.dtype in (torch.float16, torch.bfloat16)
    (_, heads, dim), (slots, kv_heads, kv_dim) = q.shape, k_cache.shape
    assert dim == kv_dim and dim in (64, 128, 256) and kv_heads > 0 and heads > 0 and heads % kv_heads == 0
    assert indices.ndim == 1 and indices.dtype == torch.int32 and len(indices) > 0
    assert ((indices >= 0) & (indices < slots)).all()
    v_tile = _SHARED[fixed][: TILE * dim].view(q.dtype).view(TILE, dim)
    tiles, outs = indices.long().split(TILE)[::-1], []
    for h, queries in enumerate(q.float().split(heads // kv_heads, 1)):
        top, total, acc = torch.full_like(queries[..., :1], -torch.inf), 0, 0
        for tokens in tiles:
            v_tile[: len(tokens)] = v_cache[tokens, h].detach()
            if fixed:
                v_tile[len(tokens) :] = 0
            scores = queries @ k_cache[tokens, h].float().T * dim**-0.5
            scores = torch.nn.functional.pad(scores, (0, TILE - len(tokens)), value=-torch.inf)
            new_top = torch.maximum(top, scores.amax(-1, keepdim=True))
            probs, shrink, top = (scores - new_top).exp(), (top - new_top).exp(), new_top
            total = total * shrink + probs.sum(-1, keepdim=True)
            acc = acc * shrink + probs @ v_tile.float()
        outs.append(acc / total)
    return torch.cat(outs, 1).to(q.dtype)


def bad(q, k_cache, v_cache, indices):
    return _kernel(q, k_cache, v_cache, indices, fixed=False)


def ok(q, k_cache, v_cache, indices):
    return _kernel(q, k_cache, v_cache, indices, fixed=True)


def example():
    torch.manual_seed(0)
    k_cache, v_cache = torch.randn(2, 256, 2, 128).half()
    return torch.randn(17, 4, 128).half(), k_cache, v_cache, torch.randperm(256)[:200].int()


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 2e-3, atol=1e-3)


def trigger():
    assert _right(ok, example())
    args = example()
    assert _right(bad, args)
    try:
        for memory in _SHARED.values():
            memory.fill_(-1)  # an unrelated kernel's integers, which read as NaN
        assert _right(ok, args)
        assert not _right(bad, args)
    finally:
        for memory in _SHARED.values():
            memory.zero_()
