"""Attention with an online softmax: training, prefill and decode."""

from itertools import pairwise

import torch
from torch.autograd.function import once_differentiable

from . import Sound, sound
from .common import BF16, FP16, INF, cdiv, check_offsets, full, indices, is_power_of_two, randn, safe_max, tiles, wide

BLOCK = 128


class OnlineSoftmax:
    """The running maximum, denominator and numerator of a tile of queries."""

    def __init__(self, q, value_dim):
        self.top = full(q, (*q.shape[:-1], 1), -INF)
        self.total = torch.zeros_like(self.top)
        self.acc = full(q, (*q.shape[:-1], value_dim))

    def add(self, scores, v):
        top = torch.maximum(self.top, scores.detach().amax(-1, keepdim=True))
        shift = safe_max(top)
        p, rescale = (scores - shift).exp(), (self.top - shift).exp()
        self.total = self.total * rescale + p.sum(-1, keepdim=True)
        self.acc = self.acc * rescale + p @ v
        self.top = top

    def denominator(self):
        return torch.where(self.total == 0, 1.0, self.total)

    def result(self):
        return self.acc / self.denominator()

    def lse(self):
        return (self.top + self.denominator().log()).squeeze(-1)


def key_tiles(rows, length, causal, window):
    start = 0 if window is None else max(0, rows.start - window + 1)
    return tiles(min(length, rows.stop) if causal else length, BLOCK, start)


def tile_scores(q, k, rows, cols, mask, scale, causal, window, cap):
    """The masked scores of one tile, and their slope with respect to the dot products."""
    scores, slope = wide(q[..., rows, :]) @ wide(k[..., cols, :]).mT * scale, scale
    if cap:
        squashed = torch.tanh(scores / cap)
        scores, slope = cap * squashed, scale * (1 - squashed * squashed)
    behind = indices(rows, q)[:, None] - indices(cols, q)
    if causal:
        scores = torch.where(behind >= 0, scores, -INF)
    if window is not None:
        scores = torch.where(behind < window, scores, -INF)
    if mask is not None:
        scores = torch.where(mask[..., rows, cols], scores, -INF)
    return scores, slope


def flash_forward(q, k, v, mask, scale, causal, window, cap):
    out = q.new_empty((*q.shape[:-1], v.shape[-1]), dtype=torch.promote_types(q.dtype, torch.float32))
    top, total = out.new_empty((*q.shape[:-1], 1)), out.new_empty((*q.shape[:-1], 1))
    for rows in tiles(q.shape[-2], BLOCK):
        state = OnlineSoftmax(q[..., rows, :], v.shape[-1])
        for cols in key_tiles(rows, k.shape[-2], causal, window):
            state.add(tile_scores(q, k, rows, cols, mask, scale, causal, window, cap)[0], wide(v[..., cols, :]))
        out[..., rows, :] = state.result()
        top[..., rows, :] = safe_max(state.top)
        total[..., rows, :] = state.denominator()
    return out, top, total


class Flash(torch.autograd.Function):
    """The backward pass recomputes each tile of probabilities from the saved row statistics."""

    @staticmethod
    def forward(ctx, q, k, v, mask, scale, causal, window, cap):
        ctx.settings = (scale, causal, window, cap)
        out, top, total = flash_forward(q, k, v, mask, *ctx.settings)
        ctx.save_for_backward(q, k, v, mask, out, top, total)
        return out.to(q.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        q, k, v, mask, out, top, total = ctx.saved_tensors
        _, causal, window, _ = ctx.settings
        dq, dk, dv = (full(t, t.shape) for t in (q, k, v))
        for rows in tiles(q.shape[-2], BLOCK):
            do = wide(grad[..., rows, :])
            delta = (do * out[..., rows, :]).sum(-1, keepdim=True)
            for cols in key_tiles(rows, k.shape[-2], causal, window):
                scores, slope = tile_scores(q, k, rows, cols, mask, *ctx.settings)
                p = (scores - top[..., rows, :]).exp() / total[..., rows, :]
                ds = p * (do @ wide(v[..., cols, :]).mT - delta) * slope
                dv[..., cols, :] += p.mT @ do
                dq[..., rows, :] += ds @ wide(k[..., cols, :])
                dk[..., cols, :] += ds.mT @ wide(q[..., rows, :])
        return dq.to(q.dtype), dk.to(k.dtype), dv.to(v.dtype), None, None, None, None, None


def check_heads(q, k, v):
    assert q.shape[:-2] == k.shape[:-2] == v.shape[:-2], "batch and heads must agree"
    assert k.shape[-2] == v.shape[-2]


def future(q_len, k_len, like):
    return torch.ones(q_len, k_len, dtype=torch.bool, device=like.device).triu(1)


@sound
def flash_attention():
    def kernel(q, k, v, causal=False, scale=None):
        check_heads(q, k, v)
        assert q.shape[-1] % 8 == 0, "head size must be a multiple of 8"
        return Flash.apply(q, k, v, None, q.shape[-1] ** -0.5 if scale is None else scale, causal, None, 0.0)

    def reference(q, k, v, causal=False, scale=None):
        scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
        if causal:
            scores = scores.masked_fill(future(q.shape[-2], k.shape[-2], q), -INF)
        return scores.softmax(-1) @ v

    args = tuple(randn(2, 4, 128, 32, dtype=BF16, grad=True) for _ in range(3))
    return Sound(kernel, reference, args, {"causal": True})


@sound
def sliding_window_attention():
    def kernel(q, k, v, window):
        assert q.shape == k.shape == v.shape
        assert window >= 1, "the window includes the query's own position"
        return Flash.apply(q, k, v, None, q.shape[-1] ** -0.5, True, window, 0.0)

    def reference(q, k, v, window):
        band = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool, device=q.device).tril().triu(1 - window)
        scores = q.float() @ k.float().mT / q.shape[-1] ** 0.5
        return (scores.masked_fill(~band, -INF).softmax(-1) @ v.float()).to(q.dtype)

    def args(batch=2, heads=2, length=128, dim=32):
        return (*(randn(batch, heads, length, dim, dtype=FP16, grad=True) for _ in range(3)), 32)

    return Sound(kernel, reference, args)


@sound
def soft_capped_attention():
    def kernel(q, k, v, softcap=0.0, causal=True):
        check_heads(q, k, v)
        assert softcap >= 0, "zero turns the cap off"
        return Flash.apply(q, k, v, None, q.shape[-1] ** -0.5, causal, None, softcap)

    def reference(q, k, v, softcap=0.0, causal=True):
        scores = q @ k.mT * q.shape[-1] ** -0.5
        if softcap > 0:
            scores = softcap * torch.tanh(scores / softcap)
        if causal:
            scores = scores.masked_fill(future(q.shape[-2], k.shape[-2], q), -INF)
        return scores.softmax(-1) @ v

    return Sound(kernel, reference, tuple(randn(2, 2, 64, 64, grad=True) for _ in range(3)), {"softcap": 30.0})


@sound
def boolean_mask_attention():
    def kernel(q, k, v, mask):
        """True means attend. A query that may see no key gives zeros."""
        check_heads(q, k, v)
        assert mask.dtype == torch.bool
        mask = mask.expand(*q.shape[:-1], k.shape[-2])
        return Flash.apply(q, k, v, mask, q.shape[-1] ** -0.5, False, None, 0.0)

    def reference(q, k, v, mask):
        scores = (q @ k.mT * q.shape[-1] ** -0.5).masked_fill(~mask, -INF)
        blind = ~mask.any(-1, keepdim=True)
        return scores.masked_fill(blind, 0.0).softmax(-1).masked_fill(blind, 0.0) @ v

    q, k, v = (randn(2, 4, 64, 32, dtype=BF16, grad=True) for _ in range(3))
    return Sound(kernel, reference, (q, k, v, torch.rand(2, 1, 64, 64) > 0.3))


@sound
def grouped_query_attention():
    def kernel(q, k, v, causal=True):
        """The layout is (batch, length, heads, dim). Query heads that share a key head run together."""
        assert q.shape[2] % k.shape[2] == 0, "query heads must be a multiple of key heads"
        assert q.stride(-1) == k.stride(-1) == v.stride(-1) == 1, "the last dimension must be contiguous"
        grouped = wide(q).transpose(1, 2).unflatten(1, (k.shape[2], -1))
        keys, values = (wide(t).transpose(1, 2).unsqueeze(2) for t in (k, v))
        out, _, _ = flash_forward(grouped, keys, values, None, q.shape[-1] ** -0.5, causal, None, 0.0)
        return out.flatten(1, 2).transpose(1, 2).contiguous().to(q.dtype)

    def reference(q, k, v, causal=True):
        k, v = (t.repeat_interleave(q.shape[2] // k.shape[2], dim=2) for t in (k, v))
        scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5
        if causal:
            scores = scores.masked_fill(future(q.shape[1], k.shape[1], q), -INF)
        return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v)

    return Sound(kernel, reference, tuple(randn(2, 64, heads, 32, dtype=BF16) for heads in (8, 2, 2)))


@sound
def varlen_attention():
    def kernel(q, k, v, cu_seqlens, causal=True):
        assert q.shape == k.shape == v.shape
        check_offsets(cu_seqlens, q.shape[0])
        out = q.new_empty(q.shape)
        for start, stop in pairwise(cu_seqlens.tolist()):
            parts = (t[start:stop].transpose(0, 1) for t in (q, k, v))
            out[start:stop] = Flash.apply(*parts, None, q.shape[-1] ** -0.5, causal, None, 0.0).transpose(0, 1)
        return out

    def reference(q, k, v, cu_seqlens, causal=True):
        outs = []
        for start, stop in pairwise(cu_seqlens.tolist()):
            scores = torch.einsum("qhd,khd->hqk", q[start:stop], k[start:stop]) * q.shape[-1] ** -0.5
            if causal:
                scores = scores.masked_fill(future(stop - start, stop - start, q), -INF)
            outs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), v[start:stop]))
        return torch.cat(outs)

    q, k, v = (randn(128, 4, 32, dtype=FP16, grad=True) for _ in range(3))
    return Sound(kernel, reference, (q, k, v, torch.tensor([0, 16, 80, 128], dtype=torch.int32)))


@sound
def paged_decode():
    def kernel(q, key_cache, value_cache, block_table, seq_lens, scale):
        _, page, kv_heads, dim = key_cache.shape
        assert is_power_of_two(page), "block size must be a power of two"
        assert q.shape[1] % kv_heads == 0
        assert ((seq_lens >= 0) & (seq_lens <= block_table.shape[1] * page)).all()
        grouped = wide(q).unflatten(1, (kv_heads, -1))
        state = OnlineSoftmax(grouped, dim)
        for cols in tiles(max(seq_lens.tolist(), default=0), BLOCK):
            at = indices(cols, q)
            live = at < seq_lens[:, None]
            blocks = torch.where(live, block_table[:, at // page], 0).long()
            k, v = (
                torch.where(live[..., None, None], wide(cache[blocks, at % page]), 0.0).transpose(1, 2)
                for cache in (key_cache, value_cache)
            )
            state.add(torch.where(live[:, None, None], grouped @ k.mT * scale, -INF), v)
        return state.result().flatten(1, 2).to(q.dtype)

    def reference(q, key_cache, value_cache, block_table, seq_lens, scale):
        outs = []
        for i, length in enumerate(seq_lens.tolist()):
            blocks = block_table[i, : cdiv(length, key_cache.shape[1])].long()
            k, v = (
                cache[blocks].flatten(0, 1)[:length].repeat_interleave(q.shape[1] // cache.shape[2], dim=1)
                for cache in (key_cache, value_cache)
            )
            p = (torch.einsum("hd,khd->hk", q[i], k) * scale).softmax(-1)
            outs.append(torch.einsum("hk,khd->hd", p, v))
        return torch.stack(outs)

    caches = (randn(32, 16, 2, 64, dtype=FP16) for _ in range(2))
    table = torch.randperm(32)[:16].view(4, 4).int()
    lengths = torch.tensor([64, 17, 40, 5], dtype=torch.int32)
    return Sound(kernel, reference, (randn(4, 8, 64, dtype=FP16), *caches, table, lengths, 0.125))


@sound
def split_kv_decode():
    def kernel(q, k, v, num_splits=4):
        """Each split attends to its own keys, and a second pass merges the splits by their log-sum-exps."""
        assert num_splits >= 1
        assert k.shape[2] >= 1
        query, parts = wide(q).unsqueeze(2), []
        for split in tiles(k.shape[2], 64 * cdiv(k.shape[2], 64 * num_splits)):
            state = OnlineSoftmax(query, v.shape[-1])
            for cols in tiles(split.stop, BLOCK, split.start):
                state.add(query @ wide(k[:, :, cols]).mT * q.shape[-1] ** -0.5, wide(v[:, :, cols]))
            parts.append(state)
        # Relative to the overall maximum, so that large scores do not swallow the log of the denominator.
        top = safe_max(torch.stack([part.top for part in parts]).amax(0))
        lses = torch.stack([part.top - top + part.denominator().log() for part in parts])
        lse = lses.logsumexp(0)
        out = ((lses - lse).exp() * torch.stack([part.result() for part in parts])).sum(0)
        return out.squeeze(2).to(q.dtype), (top + lse)[..., 0, 0]

    def reference(q, k, v, num_splits=4):
        scores = torch.einsum("bhd,bhkd->bhk", q.float(), k.float()) * q.shape[-1] ** -0.5
        return torch.einsum("bhk,bhkd->bhd", scores.softmax(-1), v.float()).to(q.dtype), scores.logsumexp(-1)

    def args(batch=2, heads=4, length=256, dim=32):
        return randn(batch, heads, dim, dtype=BF16), *(randn(batch, heads, length, dim, dtype=BF16) for _ in range(2))

    return Sound(kernel, reference, args, {"num_splits": 4})


@sound
def merge_attention_states():
    def kernel(prefix, prefix_lse, suffix, suffix_lse):
        assert prefix.shape[-1] % 8 == 0, "head size must be a multiple of 8"
        out, lse = prefix.new_empty(prefix.shape), prefix_lse.new_empty(prefix_lse.shape)
        for rows in tiles(prefix.shape[0], 256):
            a, b = wide(prefix_lse[rows]), wide(suffix_lse[rows])
            top = safe_max(torch.maximum(a, b))
            a, b = (a - top).exp(), (b - top).exp()
            total = a + b
            out[rows] = wide(prefix[rows]) * (a / total)[..., None] + wide(suffix[rows]) * (b / total)[..., None]
            lse[rows] = top + total.log()
        return out, lse

    def reference(prefix, prefix_lse, suffix, suffix_lse):
        weights = torch.stack([prefix_lse, suffix_lse]).softmax(0)[..., None]
        return (weights[0] * prefix + weights[1] * suffix).to(prefix.dtype), torch.logaddexp(prefix_lse, suffix_lse)

    args = (randn(32, 4, 64, dtype=BF16), randn(32, 4), randn(32, 4, 64, dtype=BF16), randn(32, 4))
    return Sound(kernel, reference, args)
