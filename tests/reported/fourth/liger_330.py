"""linkedin/Liger-Kernel#330: fused linear JSD hands every chunk of tokens the start of the label tensor instead of its
own slice, so later chunks ignore the wrong rows.

Chosen: beta 0.5, temperature 1, ignore index -100; the example ignores a few random tokens, as upstream's test does.
"""

import math

import torch

from tests.reported.comparing import worst_error


def reference(x, weight, teacher_x, teacher_weight, labels):
    logq, logp = (x @ weight.T).log_softmax(-1), (teacher_x @ teacher_weight.T).detach().log_softmax(-1)
    logm = torch.logaddexp(logp, logq) - math.log(2)
    rows = 0.5 * (logp.exp() * (logp - logm) + logq.exp() * (logq - logm)).sum(-1)
    live = labels != -100
    return rows[live].sum() / live.sum().clamp(min=1)


class _JSD(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, teacher_x, teacher_weight, labels, fixed):
        assert x.ndim == 2 and labels.shape == x.shape[:1]
        per_hidden = -(-len(weight) // x.shape[1])
        size = 1 << (max(1, -(-len(x) // per_hidden)) - 1).bit_length()
        count = (labels != -100).sum().clamp(min=1)
        loss, dx, dw = torch.zeros(len(x)), torch.zeros(x.shape), torch.zeros(weight.shape)
        for start in range(0, len(x), size):
            rows = slice(start, start + size)
            logq = (x[rows].float() @ weight.float().T).log_softmax(-1)
            logp = (teacher_x[rows].float() @ teacher_weight.float().T).log_softmax(-1)
            live = (labels[rows] if fixed else labels[: len(logq)])[:, None] != -100
            logm = torch.logaddexp(logp, logq) - math.log(2)
            student = torch.where(live, 0.5 * logq.exp() * (logq - logm), 0) / count
            teacher = torch.where(live, 0.5 * logp.exp() * (logp - logm), 0) / count
            loss[rows] = (student + teacher).sum(-1)
            d = student - logq.exp() * student.sum(-1, keepdim=True)
            dx[rows] = d @ weight.float()
            dw += d.T @ x[rows].float()
        ctx.save_for_backward(dx, dw)
        return loss.sum().to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        dx, dw = ctx.saved_tensors
        return (dx * grad).to(grad.dtype), (dw * grad).to(grad.dtype), None, None, None, None


def bad(x, weight, teacher_x, teacher_weight, labels):
    return _JSD.apply(x, weight, teacher_x, teacher_weight, labels, False)


def ok(x, weight, teacher_x, teacher_weight, labels):
    return _JSD.apply(x, weight, teacher_x, teacher_weight, labels, True)


def example():
    torch.manual_seed(0)
    x, weight = torch.randn(32, 64).requires_grad_(), (torch.randn(256, 64) / 8).requires_grad_()
    labels = torch.randint(256, (32,))
    labels[torch.randperm(32)[:6]] = -100
    return x, weight, torch.randn(32, 128), torch.randn(256, 128) / 11, labels


def trigger():
    assert worst_error(reference, ok, example(), torch.tensor(1.0)) < 1e-5
    assert worst_error(reference, bad, example(), torch.tensor(1.0)) > 0.1
