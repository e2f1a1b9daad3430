"""linkedin/Liger-Kernel#1329: cross entropy stores softmax / N in the logits' dtype and only then subtracts 1 / N at
the true class. For a confident prediction the two nearly cancel, and the rounding swamps that gradient.

Chosen: mean reduction without weights, smoothing or soft cap; the gradient has its own buffer, not the logits'.
"""

import torch
import torch.nn.functional as F

IGNORE = -100


def reference(logits, target):
    return F.cross_entropy(logits, target, ignore_index=IGNORE)


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, target, fixed):
        rows, vocab = logits.shape
        live = target != IGNORE
        assert logits.dtype in (torch.float16, torch.bfloat16, torch.float32) and vocab > 0
        assert target.shape == (rows,) and ((target[live] >= 0) & (target[live] < vocab)).all()
        count, label = live.sum(), torch.where(live, target, 0).long()[:, None]
        x = logits.float()
        x = x - x.amax(-1, keepdim=True)
        total = x.exp().sum(-1, keepdim=True)
        p = x.exp() / total
        grad = (p / count).to(logits.dtype)
        true = (p.gather(1, label) - 1) / count if fixed else grad.gather(1, label).float() - 1 / count
        grad.scatter_(1, label, true.to(logits.dtype))
        ctx.save_for_backward(grad.masked_fill(~live[:, None], 0))
        return ((total.log() - x.gather(1, label))[live].sum() / count).to(logits.dtype)

    @staticmethod
    def backward(ctx, dloss):
        (grad,) = ctx.saved_tensors
        return grad * dloss, None, None


def bad(logits, target):
    return _CrossEntropy.apply(logits, target, False)


def ok(logits, target):
    return _CrossEntropy.apply(logits, target, True)


def example():
    return torch.randn(32, 1000, dtype=torch.bfloat16, requires_grad=True), torch.randint(1000, (32,))


def trigger():
    def right(kernel, logits, target):
        wide = logits.detach().double().requires_grad_()
        loss, want = kernel(logits, target), reference(wide, target)
        pairs = (loss, want), (*torch.autograd.grad(loss, logits), *torch.autograd.grad(want, wide))
        return all(torch.allclose(g.double(), w, rtol=1e-2, atol=0) for g, w in pairs)

    torch.manual_seed(0)
    logits, target = example()
    assert right(ok, logits, target)
    confident = logits.detach().scatter(1, target[:, None], 14.0).requires_grad_()
    assert right(ok, confident, target) and not right(bad, confident, target)
