"""Serving kernels that write to caches, to their inputs or to a caller's buffer."""

import torch
import torch.nn.functional as F

from . import Sound, sound
from .common import BF16, FP16, indices, inverse_rms, is_power_of_two, randn, tiles, wide


def cos_sin_table(positions, rotary_dim):
    angles = torch.arange(positions)[:, None] * 10000 ** (-torch.arange(0, rotary_dim, 2) / rotary_dim)
    return torch.cat([angles.cos(), angles.sin()], -1)


@sound
def reshape_and_cache():
    def kernel(key, value, key_cache, value_cache, slot_mapping):
        """A slot of -1 marks a padding token."""
        page = key_cache.shape[1]
        assert is_power_of_two(page), "block size must be a power of two"
        used = slot_mapping[slot_mapping >= 0]
        assert len(used.unique()) == len(used), "two tokens share a slot"
        for rows in tiles(len(slot_mapping), 256):
            live = slot_mapping[rows] >= 0
            slots = slot_mapping[rows][live].long()
            where = (slots >> (page.bit_length() - 1), slots & (page - 1))
            key_cache[where] = key[rows][live].to(key_cache.dtype)
            value_cache[where] = value[rows][live].to(value_cache.dtype)

    def reference(key, value, key_cache, value_cache, slot_mapping):
        for token, slot in enumerate(slot_mapping.tolist()):
            if slot >= 0:
                block, offset = divmod(slot, key_cache.shape[1])
                key_cache[block, offset] = key[token]
                value_cache[block, offset] = value[token]

    slots = torch.randperm(128)[:16]
    slots[-3:] = -1
    tensors = (randn(*shape, dtype=FP16) for shape in [(16, 2, 32)] * 2 + [(8, 16, 2, 32)] * 2)
    return Sound(kernel, reference, (*tensors, slots), options={"in_place": ["key_cache", "value_cache"]})


@sound
def rotary_embedding_in_place():
    def kernel(positions, query, key, cos_sin_cache, is_neox=True):
        """Rotate the leading channels of each head, as many as the cache is wide."""
        rotary = cos_sin_cache.shape[1]
        assert rotary % 2 == 0
        assert rotary <= min(query.shape[-1], key.shape[-1])
        assert len(positions) == len(query) == len(key)
        first = slice(0, rotary // 2) if is_neox else slice(0, rotary, 2)
        second = slice(rotary // 2, rotary) if is_neox else slice(1, rotary, 2)
        for rows in tiles(len(positions), 256):
            cos, sin = wide(cos_sin_cache[positions[rows]])[:, None].chunk(2, -1)
            for x in (query, key):
                a, b = wide(x[rows, :, first]).clone(), wide(x[rows, :, second]).clone()
                x[rows, :, first] = a * cos - b * sin
                x[rows, :, second] = b * cos + a * sin
        return query, key

    def reference(positions, query, key, cos_sin_cache, is_neox=True):
        rotary = cos_sin_cache.shape[1]
        cos, sin = cos_sin_cache[positions][:, None].chunk(2, -1)
        for x in (query, key):
            part = x[..., :rotary]
            a, b = part.chunk(2, -1) if is_neox else (part[..., ::2], part[..., 1::2])
            halves = [a * cos - b * sin, b * cos + a * sin]
            part.copy_(torch.cat(halves, -1) if is_neox else torch.stack(halves, -1).flatten(-2))
        return query, key

    query, key = randn(32, 4, 64, dtype=BF16), randn(32, 2, 64, dtype=BF16)
    args = (torch.randint(256, (32,)), query, key, cos_sin_table(256, 64).to(BF16))
    return Sound(kernel, reference, args, {"is_neox": True}, {"in_place": ["query", "key"]})


@sound
def fused_add_rms_norm():
    def kernel(x, residual, weight, eps=1e-6):
        assert x.shape == residual.shape
        assert x.stride(-1) == 1, "the last dimension must be contiguous"
        for rows in tiles(x.shape[0], 256):
            total = wide(x[rows]) + wide(residual[rows])
            residual[rows] = total
            x[rows] = total * inverse_rms(total, eps) * wide(weight)

    def reference(x, residual, weight, eps=1e-6):
        total = x.float() + residual.float()
        residual.copy_(total)
        x.copy_(total * torch.rsqrt(total.pow(2).mean(-1, keepdim=True) + eps) * weight.float())

    def args(tokens=16, hidden=256):
        return randn(tokens, hidden, dtype=BF16), randn(tokens, hidden, dtype=BF16), randn(hidden, dtype=BF16)

    return Sound(kernel, reference, args, {"eps": 1e-6}, {"in_place": ["x", "residual"]})


@sound
def silu_and_mul_out():
    def kernel(x, out):
        half = out.shape[-1]
        assert x.shape == (*out.shape[:-1], 2 * half)
        for cols in tiles(half, 1024):
            gate, up = wide(x[..., cols]), wide(x[..., half + cols.start : half + cols.stop])
            out[..., cols] = gate * gate.sigmoid() * up
        return out

    def reference(x, out):
        gate, up = x.chunk(2, -1)
        return out.copy_(F.silu(gate) * up)

    out = torch.zeros(16, 128, dtype=FP16)
    return Sound(kernel, reference, (randn(16, 256, dtype=FP16),), {"out": out}, {"in_place": ["out"]})


@sound
def gather_paged_cache():
    def kernel(cache, block_table, seq_lens):
        """Copy each sequence's pages into a dense batch, with zeros past its length."""
        page = cache.shape[1]
        out = cache.new_empty(len(seq_lens), block_table.shape[1] * page, cache.shape[2])
        assert ((seq_lens >= 0) & (seq_lens <= out.shape[1])).all()
        for cols in tiles(out.shape[1], 256):
            at = indices(cols, cache)
            live = at < seq_lens[:, None]
            blocks = torch.where(live, block_table[:, at // page], 0).long()
            out[:, cols] = torch.where(live[..., None], cache[blocks, at % page], 0.0)
        return out

    def reference(cache, block_table, seq_lens):
        page = cache.shape[1]
        out = cache.new_zeros(len(seq_lens), block_table.shape[1] * page, cache.shape[2])
        for i, length in enumerate(seq_lens.tolist()):
            out[i, :length] = cache[block_table[i, : (length + page - 1) // page].long()].flatten(0, 1)[:length]
        return out

    table = torch.tensor([[3, 7, 1, 12], [5, 0, -1, -1], [9, -1, -1, -1]], dtype=torch.int32)
    lengths = torch.tensor([60, 32, 7], dtype=torch.int32)
    return Sound(kernel, reference, (randn(16, 16, 64, dtype=BF16), table, lengths))
