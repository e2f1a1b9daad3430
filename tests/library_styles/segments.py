"""Embedding look-ups and reductions over segments."""

from itertools import pairwise

import torch
import torch.nn.functional as F

from . import Sound, sound
from .common import BF16, FP16, INF, check_offsets, full, indices, randn, tiles, wide


def owners(offsets, tile):
    """The segment of each row of a tile, by binary search."""
    return torch.searchsorted(offsets.long().contiguous(), indices(tile, offsets), right=True) - 1


class Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx, ids, weight, padding_idx):
        flat = ids.flatten().long()
        ctx.save_for_backward(flat)
        ctx.shape, ctx.padding_idx = weight.shape, padding_idx
        out = weight.new_empty(*ids.shape, weight.shape[1])
        for rows in tiles(len(flat), 512):
            out.view(-1, weight.shape[1])[rows] = weight.index_select(0, flat[rows])
        return out

    @staticmethod
    def backward(ctx, grad):
        (flat,) = ctx.saved_tensors
        acc, grad = full(grad, ctx.shape), grad.reshape(-1, ctx.shape[1])
        for rows in tiles(len(flat), 512):
            acc.index_add_(0, flat[rows], wide(grad[rows]))
        if ctx.padding_idx is not None:
            acc[ctx.padding_idx] = 0
        return None, acc.to(grad.dtype), None


@sound
def embedding():
    def kernel(ids, weight, padding_idx=None):
        assert padding_idx is None or -len(weight) <= padding_idx < len(weight)
        return Embedding.apply(ids, weight, padding_idx)

    def reference(ids, weight, padding_idx=None):
        return F.embedding(ids, weight, padding_idx)

    def args(batch=4, length=32, vocab=100, dim=64):
        return torch.randint(vocab, (batch, length)), randn(vocab, dim, dtype=BF16, grad=True)

    return Sound(kernel, reference, args, {"padding_idx": 0})


@sound
def embedding_bag():
    def kernel(weight, ids, offsets, mean=True):
        """An empty bag gives zeros."""
        check_offsets(offsets, len(ids))
        table, acc = wide(weight), full(weight, (len(offsets) - 1, weight.shape[1]))
        for rows in tiles(len(ids), 512):
            acc = acc.index_add(0, owners(offsets, rows), table.index_select(0, ids[rows]))
        return (acc / offsets.diff().clamp(min=1)[:, None] if mean else acc).to(weight.dtype)

    def reference(weight, ids, offsets, mean=True):
        return F.embedding_bag(ids, weight, offsets, mode="mean" if mean else "sum", include_last_offset=True)

    args = (randn(100, 32, grad=True), torch.randint(100, (64,)), torch.tensor([0, 8, 8, 30, 64]))
    return Sound(kernel, reference, args, {"mean": True})


@sound
def segment_softmax():
    def kernel(scores, indptr):
        """Normalise the (edges, heads) scores over each node's edges."""
        check_offsets(indptr, len(scores))
        x, node = wide(scores), owners(indptr, slice(0, len(scores)))
        top = full(x, (len(indptr) - 1, x.shape[1]), -INF)
        top = top.scatter_reduce(0, node[:, None].expand_as(x), x.detach(), "amax")
        p, total = (x - top[node]).exp(), torch.zeros_like(top)
        for rows in tiles(len(x), 256):
            total = total + torch.zeros_like(top).index_add(0, node[rows], p[rows])
        return (p / total[node]).to(scores.dtype)

    def reference(scores, indptr):
        return torch.cat([scores[start:stop].softmax(0) for start, stop in pairwise(indptr.tolist())])

    return Sound(kernel, reference, (randn(64, 4, dtype=FP16, grad=True), torch.tensor([0, 5, 20, 21, 48, 64])))
