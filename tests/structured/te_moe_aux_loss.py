"""TransformerEngine's fused MoE load-balancing loss from router probabilities and per-expert token counts."""

import torch

kwargs = {"topk": 2, "coeff": 0.01}


def reference(probs, tokens_per_expert, topk, coeff):
    tokens, experts = probs.shape
    fraction = tokens_per_expert / (tokens * topk)
    return (probs.mean(0) * fraction).sum() * experts * coeff


class AuxLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, probs, counts, topk, coeff):
        tokens, experts = probs.shape
        ctx.const, ctx.tokens = experts * coeff / topk / tokens / tokens, tokens
        ctx.save_for_backward(counts)
        column = torch.stack([part.sum(0) for part in probs.split(64)]).sum(0)
        return (column * counts.float()).sum() * ctx.const

    @staticmethod
    def backward(ctx, grad):
        (counts,) = ctx.saved_tensors
        return (counts.float() * ctx.const * grad).repeat(ctx.tokens, 1), None, None, None


def ok(probs, tokens_per_expert, topk, coeff):
    assert probs.dim() == 2 and tokens_per_expert.shape == probs.shape[1:] and topk > 0
    assert probs.dtype == torch.float32 and tokens_per_expert.dtype in (torch.int32, torch.int64)
    return AuxLoss.apply(probs.contiguous(), tokens_per_expert, topk, coeff)


def example():
    torch.manual_seed(0)
    probs = torch.randn(256, 16).softmax(-1)
    counts = torch.bincount(probs.topk(2).indices.flatten(), minlength=16).int()
    return probs.requires_grad_(), counts
