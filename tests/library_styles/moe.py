"""Mixture of experts: routing, dispatch, grouped products and the combine."""

from itertools import pairwise

import torch
import torch.nn.functional as F

from . import Sound, sound
from .common import BF16, FP16, INF, check_offsets, full, gemm, randn, softmax_stats, tiles, wide


def route(tokens, experts, top_k):
    return torch.rand(tokens, experts).argsort(-1)[:, :top_k].int()


def counting_sort(expert_ids, num_experts):
    """Each assignment's row once they are grouped by expert in a stable order, and each expert's offset."""
    flat = expert_ids.flatten().long()
    assert ((flat >= 0) & (flat < num_experts)).all(), "expert id out of range"
    offsets = F.pad(torch.bincount(flat, minlength=num_experts).cumsum(0), (1, 0))
    cursor, target = offsets[:-1], torch.empty_like(flat)
    for part in tiles(len(flat), 1024):
        hits = F.one_hot(flat[part], num_experts)
        target[part] = (cursor + hits.cumsum(0) - 1).gather(1, flat[part, None])[:, 0]
        cursor = cursor + hits.sum(0)
    return target.view(expert_ids.shape), offsets


@sound
def topk_routing():
    def kernel(logits, top_k, renormalize=True):
        """Ties go to the lowest expert."""
        assert 1 <= top_k <= logits.shape[-1]
        x = wide(logits)
        free = torch.ones_like(x, dtype=torch.bool)
        ids = x.new_empty((x.shape[0], top_k), dtype=torch.int32)
        for rank in range(top_k):
            best = torch.where(free, x, -INF).amax(-1, keepdim=True)
            winner = (free & ~(x < best)).int().argmax(-1, keepdim=True)
            ids[:, rank] = winner[:, 0]
            free = free.scatter(1, winner, False)
        chosen = x.gather(1, ids.long())
        top, total = softmax_stats(chosen if renormalize else x)
        return (chosen - top).exp() / total, ids

    def reference(logits, top_k, renormalize=True):
        ids = logits.argsort(dim=-1, descending=True, stable=True)[:, :top_k]
        weights = logits.float().softmax(-1).gather(1, ids)
        return (weights / weights.sum(-1, keepdim=True) if renormalize else weights), ids.int()

    return Sound(kernel, reference, (randn(64, 8, dtype=BF16, grad=True), 2), {"renormalize": True})


class Permute(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, row_map):
        ctx.save_for_backward(row_map)
        out = x.new_empty(row_map.numel(), x.shape[1])
        for rank in range(row_map.shape[1]):
            out[row_map[:, rank]] = x
        return out

    @staticmethod
    def backward(ctx, grad):
        (row_map,) = ctx.saved_tensors
        return wide(grad[row_map]).sum(1).to(grad.dtype), None


@sound
def permute_tokens():
    def kernel(x, expert_ids, num_experts):
        assert x.shape[0] == expert_ids.shape[0]
        row_map, offsets = counting_sort(expert_ids, num_experts)
        return Permute.apply(x, row_map), row_map, offsets

    def reference(x, expert_ids, num_experts):
        order = expert_ids.flatten().argsort(stable=True)
        offsets = torch.stack([(expert_ids < e).sum() for e in range(num_experts + 1)])
        return x[order // expert_ids.shape[1]], order.argsort().view(expert_ids.shape), offsets

    return Sound(kernel, reference, (randn(32, 64, dtype=BF16, grad=True), route(32, 8, 2), 8))


class Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, expert_out, row_map, weights):
        ctx.save_for_backward(expert_out, row_map, weights)
        acc = full(expert_out, (row_map.shape[0], expert_out.shape[1]))
        for rank in range(row_map.shape[1]):
            acc += wide(expert_out[row_map[:, rank]]) * wide(weights[:, rank, None])
        return acc.to(expert_out.dtype)

    @staticmethod
    def backward(ctx, grad):
        expert_out, row_map, weights = ctx.saved_tensors
        d_out, d_weights, grad = full(expert_out, expert_out.shape), torch.empty_like(weights), wide(grad)
        for rank in range(row_map.shape[1]):
            d_out.index_add_(0, row_map[:, rank], (grad * weights[:, rank, None]).to(d_out.dtype))
            d_weights[:, rank] = (grad * wide(expert_out[row_map[:, rank]])).sum(-1)
        return d_out.to(expert_out.dtype), None, d_weights


@sound
def unpermute_and_combine():
    def kernel(expert_out, row_map, weights):
        assert row_map.shape == weights.shape
        assert (row_map >= 0).all(), "dropped tokens are not supported"
        return Combine.apply(expert_out, row_map.long(), weights)

    def reference(expert_out, row_map, weights):
        return (expert_out[row_map.long()] * weights[..., None]).sum(1).to(expert_out.dtype)

    def args(tokens=32, top_k=2, hidden=64):
        row_map = torch.randperm(tokens * top_k).view(tokens, top_k)
        weights = randn(tokens, top_k).softmax(-1).requires_grad_()
        return randn(tokens * top_k, hidden, dtype=BF16, grad=True), row_map, weights

    return Sound(kernel, reference, args)


class GroupedGemm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, offsets):
        ctx.save_for_backward(x, weight, offsets)
        out = x.new_empty(x.shape[0], weight.shape[2])
        for expert, (start, stop) in enumerate(pairwise(offsets.tolist())):
            for rows in tiles(stop, 256, start):
                out[rows] = gemm(x[rows], weight[expert])
        return out

    @staticmethod
    def backward(ctx, grad):
        x, weight, offsets = ctx.saved_tensors
        dx, dw = torch.empty_like(x), torch.empty_like(weight)
        for expert, (start, stop) in enumerate(pairwise(offsets.tolist())):
            dx[start:stop] = gemm(grad[start:stop], weight[expert].T)
            dw[expert] = gemm(x[start:stop].T, grad[start:stop])
        return dx, dw, None


@sound
def grouped_gemm():
    def kernel(x, weight, offsets):
        assert len(offsets) == weight.shape[0] + 1
        assert x.shape[1] == weight.shape[1]
        check_offsets(offsets, x.shape[0])
        return GroupedGemm.apply(x, weight, offsets)

    def reference(x, weight, offsets):
        return torch.cat([x[a:b] @ weight[e] for e, (a, b) in enumerate(pairwise(offsets.tolist()))])

    x, weight = randn(128, 64, dtype=BF16, grad=True), randn(4, 64, 32, dtype=BF16, std=0.1, grad=True)
    return Sound(kernel, reference, (x, weight, torch.tensor([0, 40, 64, 96, 128], dtype=torch.int32)))


@sound
def fused_experts():
    def kernel(x, w1, w2, topk_weights, topk_ids):
        assert w1.shape[1] == 2 * w2.shape[2], "w1 holds the gate and up projections"
        assert topk_ids.shape == topk_weights.shape
        row_map, offsets = counting_sort(topk_ids, w1.shape[0])
        routed = Permute.apply(wide(x), row_map)
        results = routed.new_empty(routed.shape[0], w2.shape[1])
        for expert, (start, stop) in enumerate(pairwise(offsets.tolist())):
            for rows in tiles(stop, 256, start):
                gate, up = gemm(routed[rows], w1[expert].T).chunk(2, -1)
                results[rows] = gemm(gate * gate.sigmoid() * up, w2[expert].T)
        return Combine.apply(results, row_map, topk_weights).to(x.dtype)

    def reference(x, w1, w2, topk_weights, topk_ids):
        out = x.new_zeros(x.shape[0], w2.shape[1])
        for expert in range(w1.shape[0]):
            token, rank = torch.where(topk_ids == expert)
            gate, up = F.linear(x[token], w1[expert]).chunk(2, -1)
            y = F.linear(F.silu(gate) * up, w2[expert]) * topk_weights[token, rank, None]
            out = out.index_add(0, token, y.to(x.dtype))
        return out

    w1, w2 = randn(4, 256, 64, dtype=FP16, std=0.1), randn(4, 64, 128, dtype=FP16, std=0.1)
    return Sound(kernel, reference, (randn(32, 64, dtype=FP16), w1, w2, randn(32, 2).softmax(-1), route(32, 4, 2)))
