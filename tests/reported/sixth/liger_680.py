"""linkedin/Liger-Kernel#680: the cross-entropy backward scales the stored gradient by one scalar loaded from
grad_output, so with reduction="none" every row gets the first row's upstream gradient.

Chosen: the gradient has its own buffer instead of overwriting the logits; no smoothing, class weights or softcap;
only the "none" and "sum" reductions; the example is the per-token case, which upstream already tested.
"""

import torch
import torch.nn.functional as F

kwargs = {"reduction": "none"}


def reference(logits, target, reduction="none"):
    return F.cross_entropy(logits, target, reduction=reduction)


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, target, reduction, fixed):
        assert reduction in ("none", "sum") and logits.dim() == 2 and target.shape == logits.shape[:1]
        live = target != -100
        label = torch.where(live, target, 0)[:, None]
        assert ((label >= 0) & (label < logits.shape[1])).all()
        x = logits.to(torch.promote_types(logits.dtype, torch.float32))
        x = x - x.amax(1, keepdim=True)
        e = x.exp()
        total = e.sum(1, keepdim=True)
        loss = torch.where(live, (total.log() - x.gather(1, label))[:, 0], 0)
        grad = (e / total).scatter_add_(1, label, -torch.ones_like(total))
        ctx.save_for_backward(torch.where(live[:, None], grad, 0))
        ctx.fixed, ctx.dtype = fixed, logits.dtype
        return (loss if reduction == "none" else loss.sum()).to(logits.dtype)

    @staticmethod
    def backward(ctx, dy):
        (grad,) = ctx.saved_tensors
        factor = dy[:, None] if ctx.fixed and dy.dim() else dy.reshape(-1)[:1]
        return (grad * factor).to(ctx.dtype), None, None, None


def bad(logits, target, reduction="none"):
    return _CrossEntropy.apply(logits, target, reduction, False)


def ok(logits, target, reduction="none"):
    return _CrossEntropy.apply(logits, target, reduction, True)


def example():
    return torch.randn(32, 512, requires_grad=True), torch.randint(512, (32,))


def _run(fn, args, dy, dtype=None, **options):
    args = [
        a.detach().to(dtype or a.dtype).requires_grad_(a.requires_grad) if a.is_floating_point() else a for a in args
    ]
    out = fn(*args, **options)
    return [
        t.double() for t in (out, *torch.autograd.grad(out, [a for a in args if a.requires_grad], dy.to(out.dtype)))
    ]


def _matches(fn, args, dy):
    pairs = zip(_run(fn, args, dy), _run(reference, args, dy, torch.float64))
    return all(torch.allclose(a, b, atol=1e-5, rtol=1e-4) for a, b in pairs)


def trigger():
    torch.manual_seed(0)
    args = example()
    assert _matches(ok, args, torch.ones(32))
    dy = torch.rand(32)
    assert _matches(ok, args, dy) and not _matches(bad, args, dy)
