"""unslothai/unsloth#5002: the backward of the cross entropy stores the gradient over the saved logits, and autograd is
not told. Whatever reads the logits afterwards, such as the backward of a second loss, gets the gradient instead.

Chosen: fp32; no soft cap or scaling; the mean over the labels that are not -100.
"""

import torch
import torch.nn.functional as F

from tests.reported.comparing import worst_error


def reference(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, labels, fixed):
        ctx.save_for_backward(logits, labels)
        ctx.fixed = fixed
        picked = logits.float().log_softmax(-1).gather(-1, labels.clamp(min=0)[:, None])[:, 0]
        return torch.where(labels >= 0, -picked, 0)

    @staticmethod
    def backward(ctx, dloss):
        logits, labels = ctx.saved_tensors
        slope = logits.float().softmax(-1) - F.one_hot(labels.clamp(min=0), logits.shape[1])
        grad = torch.where(labels[:, None] >= 0, dloss[:, None] * slope, 0)
        return (torch.empty_like(logits) if ctx.fixed else logits.data).copy_(grad), None, None


def _kernel(logits, labels, fixed):
    assert logits.ndim == 3 and logits.is_contiguous() and labels.shape == logits.shape[:2] and logits.numel()
    assert ((labels == -100) | ((labels >= 0) & (labels < logits.shape[2]))).all()
    return _Loss.apply(logits.flatten(0, 1), labels.flatten(), fixed).sum() / (labels >= 0).sum()


def bad(logits, labels):
    return _kernel(logits, labels, fixed=False)


def ok(logits, labels):
    return _kernel(logits, labels, fixed=True)


def example():
    torch.manual_seed(0)
    labels = torch.randint(128, (2, 16))
    labels[:, -1] = -100
    return torch.randn(2, 16, 128, requires_grad=True), labels


def _with_second_loss(loss):
    return lambda logits, labels: logits.square().mean() + loss(logits, labels)


def trigger():
    one, both = torch.tensor(1.0), _with_second_loss(reference)
    assert worst_error(reference, ok, example(), one) < 1e-5
    assert worst_error(both, _with_second_loss(ok), example(), one) < 1e-5
    assert worst_error(both, _with_second_loss(bad), example(), one) > 1e-2
