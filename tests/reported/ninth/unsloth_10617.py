"""unslothai/unsloth#10617: the RMSNorm wrapper flattens its tensors with reshape, which may return a strided view, and
the kernels step along a row one element at a time. A strided gradient, input or weight is read at the wrong places.

Chosen: the Gemma variant, with a frozen weight; memory past an allocation reads as zero; the stray writes of the input
gradient are left out.
"""

import torch


def reference(x, weight, eps=1e-6):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps) * (1 + weight)


def _load(tensor, fixed):
    rows = tensor.detach().reshape(-1, tensor.shape[-1])
    if fixed:
        rows = rows.contiguous()
    memory = rows.as_strided((rows.untyped_storage().nbytes() // rows.element_size(),), (1,), 0)
    at = rows.storage_offset() + torch.arange(len(rows))[:, None] * rows.stride(0) + torch.arange(rows.shape[1])
    return memory[at.clamp(max=len(memory) - 1)].float().masked_fill(at >= len(memory), 0)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, eps, fixed):
        rows = _load(x, fixed)
        rstd = torch.rsqrt(rows.square().mean(-1, keepdim=True) + eps)
        ctx.save_for_backward(x, weight, rstd)
        ctx.fixed = fixed
        return (rows * rstd * (1 + _load(weight, fixed))).view(x.shape).to(x.dtype, copy=True)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, dy):
        x, weight, rstd = ctx.saved_tensors
        unit = _load(x, ctx.fixed) * rstd
        pull = _load(dy, ctx.fixed) * (1 + _load(weight, ctx.fixed))
        dx = rstd * (pull - unit * (pull * unit).mean(-1, keepdim=True))
        return dx.view(x.shape).to(x.dtype), None, None, None


def _kernel(x, weight, eps, fixed):
    assert weight.shape == x.shape[-1:] and 0 < x.shape[-1] <= 65536 and eps > 0
    assert not weight.requires_grad, "the weight is frozen"
    return _Norm.apply(x, weight, eps, fixed)


def bad(x, weight, eps=1e-6):
    return _kernel(x, weight, eps, fixed=False)


def ok(x, weight, eps=1e-6):
    return _kernel(x, weight, eps, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.randn(2, 16, 256, dtype=torch.float16, requires_grad=True), (torch.randn(256) * 0.1).half()


def _right(kernel, args):
    wide = [a.detach().double().requires_grad_(a.requires_grad) if a.is_floating_point() else a for a in args]
    got, want = kernel(*args), reference(*wide)
    upstream = torch.randn_like(got)
    got = got, *torch.autograd.grad(got, [a for a in args if a.requires_grad], upstream)
    want = want, *torch.autograd.grad(want, [a for a in wide if a.requires_grad], upstream.double())
    return all(torch.allclose(a.double(), b, rtol=4e-3, atol=4e-3) for a, b in zip(got, want, strict=True))


def trigger():
    assert _right(ok, example())
    x, weight = torch.randn(8, 64, requires_grad=True), torch.randn(64)
    upstream = torch.randn(8, 128)[:, ::2]
    want, good, wrong = (torch.autograd.grad(f(x, weight), x, upstream)[0] for f in (reference, ok, bad))
    assert torch.allclose(good, want, atol=1e-4)
    assert not torch.allclose(wrong, want, atol=1e-2)
