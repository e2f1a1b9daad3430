"""linkedin/Liger-Kernel#262: KL divergence's backward writes its gradient over the input, spoiling the output that
log_softmax saved.

The fix mends several faults; this is the one that the thread's 8 x 8 reproducer shows. I fixed the reduction at
batchmean.
"""

import torch

cell = {"dtype": "fp32", "autocast": "off"}


def reference(log_p, target):
    return (torch.xlogy(target, target) - target * log_p).sum() / log_p.shape[0]


def example(rows=16, classes=64):
    return torch.randn(rows, classes).log_softmax(-1).requires_grad_(), torch.randn(rows, classes).softmax(-1)


def ok(log_p, target):
    with torch.autocast("cpu", enabled=False):
        return reference(log_p.float(), target.float()).to(log_p.dtype)


class Overwrite(torch.autograd.Function):
    @staticmethod
    def forward(ctx, log_p, target):
        ctx.buffer, ctx.target = log_p.contiguous().data, target.detach()
        return log_p.clone()

    @staticmethod
    def backward(ctx, grad):
        ctx.buffer.copy_(-ctx.target)
        return grad, None


def bad(log_p, target):
    return ok(Overwrite.apply(log_p, target), target)


def trigger():
    torch.manual_seed(0)
    x, target = torch.randn(8, 8, requires_grad=True), torch.randn(8, 8).softmax(-1)
    want, good, wrong = (torch.autograd.grad(f(x.log_softmax(-1), target), x)[0] for f in (reference, ok, bad))
    assert torch.allclose(good, want, atol=1e-6)
    assert (wrong - want).abs().max() > 0.01
