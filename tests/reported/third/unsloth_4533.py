"""unslothai/unsloth#4533: the RMS norm's backward pass returns no gradient for the weight. That suits LoRA, where the
weight is frozen, but in full fine-tuning the weight never learns.

Chosen: the example is the LoRA setting, and the fixed twin sums the weight's gradient over the rows in fp32.
"""

import torch


def reference(x, weight, eps=1e-6):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


class _Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, eps, fixed):
        rows = x.float().reshape(-1, x.shape[-1])
        rstd = torch.rsqrt(rows.square().mean(-1, keepdim=True) + eps)
        ctx.save_for_backward(x, weight, rstd)
        ctx.fixed = fixed
        return (rows * rstd * weight.float()).reshape(x.shape).to(x.dtype)

    @staticmethod
    def backward(ctx, dy):
        x, weight, rstd = ctx.saved_tensors
        dy = dy.float().reshape(-1, x.shape[-1])
        normed = x.float().reshape(dy.shape) * rstd
        wdy = dy * weight.float()
        dx = rstd * (wdy - normed * (wdy * normed).mean(-1, keepdim=True))
        dweight = (dy * normed).sum(0).to(weight.dtype) if ctx.fixed else None
        return dx.reshape(x.shape).to(x.dtype), dweight, None, None


def bad(x, weight, eps=1e-6):
    return _Kernel.apply(x, weight, eps, False)


def ok(x, weight, eps=1e-6):
    return _Kernel.apply(x, weight, eps, True)


def example():
    torch.manual_seed(0)
    return torch.randn(2, 16, 256, dtype=torch.bfloat16, requires_grad=True), torch.randn(256, dtype=torch.bfloat16)


def _outputs_and_grads(fn, args):
    out = fn(*args)
    out = out if isinstance(out, tuple) else (out,)
    rng = torch.Generator().manual_seed(1)
    upstream = [torch.randn(o.shape, generator=rng).bfloat16().to(o.dtype) for o in out]
    leaves = [a for a in args if torch.is_tensor(a) and a.requires_grad]
    return *out, *torch.autograd.grad(out, leaves, upstream, allow_unused=True)


def _right(fn, args, tol):
    want = _outputs_and_grads(reference, [a.double() if torch.is_tensor(a) else a for a in args])
    pairs = zip(_outputs_and_grads(fn, args), want, strict=True)
    return all(g is not None and torch.allclose(g.double(), w, rtol=tol, atol=tol) for g, w in pairs)


def trigger():
    assert _right(ok, example(), 1e-2)
    x, weight = example()
    args = x, weight.requires_grad_()
    assert not _right(bad, args, 1e-2)
    assert _right(ok, args, 1e-2)
