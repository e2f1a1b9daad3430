"""linkedin/Liger-Kernel#968: with reduction='none', fused linear cross entropy scales every row's gradient by the
first element of grad_output.

That the first element is the one used is inferred from the all-zero gradients and from #680.
"""

import torch
import torch.nn.functional as F

cell = {"dtype": "fp32", "autocast": "off"}


def reference(x, weight, target):
    return F.cross_entropy(x @ weight.T, target, reduction="none")


def example(tokens=16, hidden=32, vocab=64):
    x, weight = torch.randn(tokens, hidden), torch.randn(vocab, hidden) / hidden**0.5
    return x.requires_grad_(), weight.requires_grad_(), torch.randint(vocab, (tokens,))


def ok(x, weight, target):
    with torch.autocast("cpu", enabled=False):
        return reference(x.float(), weight.float(), target).to(x.dtype)


class AsScalar(torch.autograd.Function):
    @staticmethod
    def forward(ctx, loss):
        return loss.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad[:1].expand_as(grad)


def bad(x, weight, target):
    return AsScalar.apply(ok(x, weight, target))


def trigger():
    torch.manual_seed(0)
    x, weight, target = example(8, 10, 15)
    target[0] = -100
    mask = (target != -100).float()
    want, good, wrong = (torch.autograd.grad((f(x, weight, target) * mask).sum(), x)[0] for f in (reference, ok, bad))
    assert torch.allclose(good, want, atol=1e-6)
    assert want.any() and not wrong.any()
