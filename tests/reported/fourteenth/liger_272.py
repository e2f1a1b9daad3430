"""linkedin/Liger-Kernel#272: the cross entropy forward stores the gradient over its input, by a write that autograd's
version counter does not see. An earlier op that saved this tensor, such as a softmax, then computes a wrong gradient
and nothing raises.

Chosen: the mean loss with no ignored rows. The twin stores the gradient in a copy, as #1251 proposes.
"""

import torch

from tests.reported.comparing import outputs_agree


def reference(logits, target):
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return torch.nn.functional.cross_entropy(wide, target).to(logits.dtype)


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, target, fixed):
        store = logits.clone() if fixed or logits.stride(1) != 1 else logits
        log_probs, rows = logits.float().log_softmax(1), torch.arange(len(target))
        grad = log_probs.exp()
        grad[rows, target] -= 1
        grad = grad / len(target)
        if store.stride(0) < store.shape[1]:  # rows that share memory cannot hold a gradient each
            store = store.clone()
        store.data.copy_(grad)
        ctx.save_for_backward(store.detach())
        return -log_probs[rows, target].mean().to(logits.dtype)

    @staticmethod
    def backward(ctx, d_loss):
        return ctx.saved_tensors[0] * d_loss, None, None


def _kernel(logits, target, fixed):
    assert logits.ndim == 2 and logits.numel() > 0 and logits.dtype in (torch.float16, torch.bfloat16, torch.float32)
    assert target.shape == logits.shape[:1] and target.dtype == torch.int64
    assert ((target >= 0) & (target < logits.shape[1])).all()
    return _CrossEntropy.apply(logits, target, fixed)


def bad(logits, target):
    return _kernel(logits, target, fixed=False)


def ok(logits, target):
    return _kernel(logits, target, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.randn(16, 512, requires_grad=True), torch.randint(512, (16,))


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-5, atol=1e-6)


def _through_softmax(loss, x, target):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(loss(x.softmax(1), target), x)[0].double()


def trigger():
    assert _right(ok, example())
    x, target = torch.randn(8, 8), torch.randint(8, (8,))
    want = _through_softmax(reference, x.double(), target)
    assert torch.allclose(_through_softmax(ok, x, target), want, atol=1e-6)
    assert not torch.allclose(_through_softmax(bad, x, target), want, atol=1e-3)
