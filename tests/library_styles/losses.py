"""Fused losses. Each returns its loss in the accumulator's type."""

import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable

from . import Sound, sound
from .common import BF16, FP16, acc_dtype, full, gemm, indices, randn, softmax_stats, tiles, wide


def labels(rows, vocab):
    target = torch.randint(vocab, (rows,))
    target[3::8] = -100
    return target


def live_targets(target, vocab, ignore_index):
    live = target != ignore_index
    assert ((target[live] >= 0) & (target[live] < vocab)).all(), "target out of range"
    return live[:, None], torch.where(live, target, 0)[:, None]


class CrossEntropy(torch.autograd.Function):
    """Losses by row, with optional label smoothing and a penalty on the squared log-sum-exp."""

    @staticmethod
    def forward(ctx, logits, target, ignore_index, smoothing, z_scale):
        vocab = logits.shape[1]
        live, picked = live_targets(target, vocab, ignore_index)
        top, total = softmax_stats(logits)
        loss = (top - wide(logits.gather(1, picked))) * (1 - smoothing) + total.log()
        if smoothing:
            for cols in tiles(vocab, 2048):
                loss += ((top - wide(logits[:, cols])) / vocab).sum(-1, keepdim=True) * smoothing
        if z_scale:
            loss += z_scale * (top + total.log()).square()
        ctx.save_for_backward(logits, live, picked, top, total)
        ctx.settings = (smoothing, z_scale)
        return torch.where(live, loss, 0.0).sum(1)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        logits, live, picked, top, total = ctx.saved_tensors
        smoothing, z_scale = ctx.settings
        out = torch.empty_like(logits)
        for cols in tiles(logits.shape[1], 2048):
            p = (wide(logits[:, cols]) - top).exp() / total
            hit = (indices(cols, logits) == picked).to(p.dtype)
            slope = (p - hit) + smoothing * (hit - 1 / logits.shape[1])
            if z_scale:
                slope += 2 * z_scale * (top + total.log()) * p
            out[:, cols] = torch.where(live, slope * grad[:, None], 0.0)
        return out, None, None, None, None


@sound
def fused_cross_entropy():
    def kernel(logits, target, ignore_index=-100, label_smoothing=0.0, reduction="mean"):
        assert 0 <= label_smoothing <= 1
        assert reduction in ("mean", "sum", "none")
        losses = CrossEntropy.apply(logits, target, ignore_index, label_smoothing, 0.0)
        if reduction == "none":
            return losses
        return losses.sum() / (target != ignore_index).sum() if reduction == "mean" else losses.sum()

    def reference(logits, target, ignore_index=-100, label_smoothing=0.0, reduction="mean"):
        return F.cross_entropy(
            logits.float(), target, ignore_index=ignore_index, label_smoothing=label_smoothing, reduction=reduction
        )

    args = (randn(32, 512, dtype=BF16, grad=True), labels(32, 512))
    return Sound(kernel, reference, args, {"ignore_index": -100, "label_smoothing": 0.1})


@sound
def cross_entropy_with_z_loss():
    def kernel(logits, target, z_scale=1e-4):
        return CrossEntropy.apply(logits, target, -100, 0.0, z_scale)

    def reference(logits, target, z_scale=1e-4):
        logits = logits.float()
        penalty = z_scale * logits.logsumexp(-1).square()
        return F.cross_entropy(logits, target, reduction="none") + penalty.masked_fill(target == -100, 0.0)

    def args(tokens=32, vocab=1000):
        return randn(tokens, vocab, dtype=FP16, grad=True), labels(tokens, vocab)

    return Sound(kernel, reference, args, {"z_scale": 1e-4})


class LinearCrossEntropy(torch.autograd.Function):
    """Logits exist for one chunk of rows at a time, so the forward pass takes the gradients too."""

    @staticmethod
    def forward(ctx, hidden, weight, target, ignore_index):
        live, picked = live_targets(target, weight.shape[0], ignore_index)
        loss, dw = full(hidden, ()), full(weight, weight.shape)
        dh = torch.empty_like(hidden, dtype=acc_dtype(hidden))
        for rows in tiles(hidden.shape[0], 128):
            h = torch.where(live[rows], wide(hidden[rows]), 0.0)
            logits = gemm(h, weight.T)
            top, total = softmax_stats(logits)
            loss += torch.where(live[rows], top - logits.gather(1, picked[rows]) + total.log(), 0.0).sum()
            slope = ((logits - top).exp() / total).scatter_add(1, picked[rows], -torch.ones_like(top))
            slope = torch.where(live[rows], slope, 0.0)
            dh[rows] = gemm(slope, weight, 1024)
            dw += slope.T @ h
        count = live.sum().clamp(min=1)
        ctx.save_for_backward(dh / count, dw / count)
        ctx.dtypes = (hidden.dtype, weight.dtype)
        return loss / count

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        dh, dw = ctx.saved_tensors
        return (dh * grad).to(ctx.dtypes[0]), (dw * grad).to(ctx.dtypes[1]), None, None


@sound
def chunked_linear_cross_entropy():
    def kernel(hidden, weight, target, ignore_index=-100):
        assert hidden.shape[1] == weight.shape[1]
        return LinearCrossEntropy.apply(hidden, weight, target, ignore_index)

    def reference(hidden, weight, target, ignore_index=-100):
        total = F.cross_entropy(F.linear(hidden, weight).float(), target, ignore_index=ignore_index, reduction="sum")
        return total / (target != ignore_index).sum().clamp(min=1)

    hidden, weight = randn(64, 64, dtype=BF16, grad=True), randn(256, 64, dtype=BF16, std=0.1, grad=True)
    return Sound(kernel, reference, (hidden, weight, labels(64, 256)))


class KLDivergence(torch.autograd.Function):
    @staticmethod
    def forward(ctx, log_q, p):
        ctx.save_for_backward(p)
        ctx.dtype = log_q.dtype
        acc = full(log_q, log_q.shape[:1])
        for cols in tiles(p.shape[1], 2048):
            target = wide(p[:, cols])
            acc += torch.where(target == 0, 0.0, target * (target.log() - wide(log_q[:, cols]))).sum(-1)
        return acc.sum() / p.shape[0]

    @staticmethod
    def backward(ctx, grad):
        (p,) = ctx.saved_tensors
        return (wide(p) * (-grad / p.shape[0])).to(ctx.dtype), None


@sound
def kl_divergence():
    def kernel(log_q, p):
        """The teacher's probabilities `p` are constants."""
        assert log_q.shape == p.shape
        return KLDivergence.apply(log_q, p)

    def reference(log_q, p):
        return F.kl_div(log_q.float(), p.detach().float(), reduction="batchmean")

    return Sound(kernel, reference, (randn(16, 256).log_softmax(-1).requires_grad_(), randn(16, 256).softmax(-1)))


@sound
def jensen_shannon():
    def kernel(p, q, beta=0.5):
        """The generalised divergence of each pair of rows of probabilities."""
        assert 0 < beta < 1
        assert p.shape == q.shape
        acc = full(p, p.shape[:-1])
        for cols in tiles(p.shape[-1], 2048):
            a, b = wide(p[..., cols]), wide(q[..., cols])
            mixture = beta * a + (1 - beta) * b
            for share, x in ((beta, a), (1 - beta, b)):
                unused = (x == 0) | (mixture == 0)
                ratio = torch.where(unused, 1.0, x) / torch.where(unused, 1.0, mixture)
                acc = acc + share * (x * ratio.log()).sum(-1)
        return acc

    def reference(p, q, beta=0.5):
        p, q = p.float(), q.float()
        m = beta * p + (1 - beta) * q
        kl_p, kl_q = ((torch.xlogy(x, x) - torch.xlogy(x, m)).sum(-1) for x in (p, q))
        return beta * kl_p + (1 - beta) * kl_q

    return Sound(kernel, reference, (randn(16, 128).softmax(-1), randn(16, 128).softmax(-1)), {"beta": 0.5})
