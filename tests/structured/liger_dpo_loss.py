"""A fused DPO loss in Liger's style: chosen sequences fill the first half of the batch and rejected ones the second,
with an online log-sum-exp over vocabulary tiles.
"""

import torch
import torch.nn.functional as F

kwargs = {"beta": 0.1, "ignore_index": -100}


def reference(logits, labels, ref_logps, beta=0.1, ignore_index=-100):
    nll = F.cross_entropy(logits.float().transpose(1, 2), labels, ignore_index=ignore_index, reduction="none")
    chosen, rejected = (-nll.sum(1) - ref_logps).chunk(2)
    return -F.logsigmoid(beta * (chosen - rejected)).mean()


class Dpo(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, labels, ref_logps, beta, ignore_index):
        live = (labels != ignore_index)[..., None]
        target = labels[..., None] * live
        top = torch.full(target.shape, torch.finfo(torch.float32).min, dtype=torch.float32, device=logits.device)
        total = torch.zeros_like(top)
        for tile in logits.split(128, -1):
            tile = tile.float()
            new = torch.maximum(top, tile.amax(-1, keepdim=True))
            total = total * (top - new).exp() + (tile - new).exp().sum(-1, keepdim=True)
            top = new
        logp = torch.where(live, logits.gather(-1, target).float() - top - total.log(), 0)
        chosen, rejected = (logp.sum((1, 2)) - ref_logps).chunk(2)
        margin = beta * (chosen - rejected)
        ctx.save_for_backward(logits, target, live, top, total, margin)
        ctx.beta = beta
        return ((-margin).clamp(min=0) + (-margin.abs()).exp().log1p()).mean()

    @staticmethod
    def backward(ctx, grad):
        logits, target, live, top, total, margin = ctx.saved_tensors
        w = grad * ctx.beta * torch.sigmoid(-margin) / margin.numel()
        w = torch.cat([w, -w])
        p = ((logits.float() - top).exp() / total).scatter_add_(-1, target, -torch.ones_like(top))
        return torch.where(live, p * w[:, None, None], 0).to(logits.dtype), None, w, None, None


def ok(logits, labels, ref_logps, beta=0.1, ignore_index=-100):
    assert logits.dim() == 3 and logits.shape[0] % 2 == 0 and labels.shape == logits.shape[:2]
    assert labels.dtype == torch.int64 and ref_logps.shape == logits.shape[:1] and ref_logps.dtype == torch.float32
    return Dpo.apply(logits.contiguous(), labels, ref_logps, beta, ignore_index)


def example():
    torch.manual_seed(0)
    labels = torch.randint(0, 512, (4, 16))
    labels[:, :4] = -100
    return torch.randn(4, 16, 512).bfloat16().requires_grad_(), labels, torch.randn(4) * 4 - 80
