"""MegaBlocks' binned gather, which copies routed tokens into fixed-capacity expert bins. Tokens beyond the capacity are
dropped and unused slots are zero.
"""

import torch

kwargs = {"num_experts": 8, "capacity": 16}


def reference(x, top_experts, num_experts, capacity):
    out = x.new_zeros(num_experts, capacity, x.shape[1], dtype=torch.float32)
    h = x.float()
    for e in range(num_experts):
        tokens = (top_experts == e).nonzero()[:capacity, 0]
        out[e, : len(tokens)] = h[tokens]
    return out.to(x.dtype)


class BinnedGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, top_experts, num_experts, capacity):
        experts, order = top_experts.flatten().long().sort(stable=True)
        counts = torch.bincount(experts, minlength=num_experts)
        rank = torch.arange(len(order), device=x.device) - (counts.cumsum(0) - counts)[experts]
        kept = rank < capacity
        source, slot = order[kept], (experts * capacity + rank)[kept]
        out = x.new_zeros(num_experts, capacity, x.shape[1])
        for c in range(0, x.shape[1], 64):
            out.flatten(0, 1)[slot, c : c + 64] = x[source // top_experts.shape[1], c : c + 64]
        ctx.save_for_backward(source, slot)
        ctx.routing_shape = top_experts.shape
        return out

    @staticmethod
    def backward(ctx, grad):
        source, slot = ctx.saved_tensors
        copies = grad.new_zeros(*ctx.routing_shape, grad.shape[2])
        copies.flatten(0, 1)[source] = grad.flatten(0, 1)[slot]
        return copies.float().sum(1).to(grad.dtype), None, None, None


def ok(x, top_experts, num_experts, capacity):
    if x.ndim != 2 or top_experts.ndim != 2:
        raise ValueError("expected 2-D tensors")
    if x.shape[0] != top_experts.shape[0]:
        raise ValueError("expected one row of experts per token")
    return BinnedGather.apply(x, top_experts, num_experts, capacity)


def example():
    torch.manual_seed(0)
    tokens, hidden, top_k = 60, 128, 2
    return torch.randn(tokens, hidden).half().requires_grad_(), torch.rand(tokens, 8).topk(top_k).indices.int()
