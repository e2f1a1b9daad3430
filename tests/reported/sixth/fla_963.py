"""fla-org/flash-linear-attention#963: L2Wrap passes the loss through and adds a penalty gradient on each token's
largest logit, but its backward does not multiply that gradient by the upstream one.

Chosen: the reference adds the penalty and subtracts its detached value; the wrapped loss is a leaf scalar.
"""

import torch


def reference(loss, logits, factor=1e-4):
    penalty = 0.5 * factor * logits.max(-1).values.square().mean()
    return loss + (penalty - penalty.detach())


class _L2Wrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx, loss, logits, factor, fixed):
        assert loss.dim() == 0 and logits.dim() == 3 and logits.numel() > 0
        top, where = logits.max(-1, keepdim=True)
        top = top.to(torch.promote_types(logits.dtype, torch.float32))
        ctx.save_for_backward(top * (factor / top.numel()), where)
        ctx.shape, ctx.dtype, ctx.fixed = logits.shape, logits.dtype, fixed
        return loss.clone()

    @staticmethod
    def backward(ctx, dy):
        pull, where = ctx.saved_tensors
        if ctx.fixed:
            pull = pull * dy
        dlogits = pull.new_zeros(ctx.shape).scatter_(-1, where, pull)
        return dy, dlogits.to(ctx.dtype), None, None


def bad(loss, logits, factor=1e-4):
    return _L2Wrap.apply(loss, logits, factor, False)


def ok(loss, logits, factor=1e-4):
    return _L2Wrap.apply(loss, logits, factor, True)


def example():
    return torch.tensor(5.5, requires_grad=True), torch.randn(4, 16, 256, requires_grad=True)


def _run(fn, args, dy, dtype=None, **options):
    args = [
        a.detach().to(dtype or a.dtype).requires_grad_(a.requires_grad) if a.is_floating_point() else a for a in args
    ]
    out = fn(*args, **options)
    return [
        t.double() for t in (out, *torch.autograd.grad(out, [a for a in args if a.requires_grad], dy.to(out.dtype)))
    ]


def trigger():
    torch.manual_seed(0)
    args = example()
    for fn, upstream, right in ((ok, 1.0, True), (ok, 0.25, True), (bad, 0.25, False)):
        dy = torch.tensor(upstream)
        pairs = zip(_run(fn, args, dy), _run(reference, args, dy, torch.float64))
        assert all(torch.allclose(a, b, atol=0, rtol=1e-5) for a, b in pairs) == right
