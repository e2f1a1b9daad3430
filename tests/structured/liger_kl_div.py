"""Liger's KL divergence with batchmean reduction, from log-probabilities and target probabilities."""

import torch
import torch.nn.functional as F


def reference(log_pred, target):
    return F.kl_div(log_pred.float(), target.float(), reduction="batchmean")


class KLDiv(torch.autograd.Function):
    @staticmethod
    def forward(ctx, log_pred, target):
        rows = torch.zeros(target.shape[0], dtype=torch.float32, device=target.device)
        for y, t in zip(log_pred.split(256, 1), target.split(256, 1)):
            t = t.float()
            rows += (t * (torch.where(t == 0, 1, t).log() - y.float())).sum(1)
        ctx.save_for_backward(target)
        return rows.sum() / target.shape[0]

    @staticmethod
    def backward(ctx, grad):
        (target,) = ctx.saved_tensors
        return (-target.float() * (grad / target.shape[0])).to(target.dtype), None


def ok(log_pred, target):
    assert log_pred.dim() == 2 and log_pred.shape == target.shape and log_pred.dtype == target.dtype
    assert not target.requires_grad
    return KLDiv.apply(log_pred.contiguous(), target.contiguous())


def example():
    torch.manual_seed(0)
    return torch.randn(32, 1024).log_softmax(-1).bfloat16().requires_grad_(), torch.randn(32, 1024).softmax(
        -1
    ).bfloat16()
