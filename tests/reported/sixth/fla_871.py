"""fla-org/flash-linear-attention#871: the causal conv1d backward addresses dy as a dense [B, T, D] tensor, so a
strided dy, such as the slice that the backward of torch.cat hands over, gives wrong gradients.

Chosen: no activation, state or packed sequences; a read past the end of dy's storage raises.
"""

import torch
import torch.nn.functional as F


def reference(x, weight, bias):
    padded = F.pad(x.transpose(1, 2), (weight.shape[1] - 1, 0))
    return F.conv1d(padded, weight[:, None], bias, groups=len(weight)).transpose(1, 2)


class _Conv(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias, fixed):
        (_, length, dim), width = x.shape, weight.shape[1]
        assert weight.shape == (dim, width) and bias.shape == (dim,) and width > 0
        ctx.save_for_backward(x, weight)
        ctx.fixed = fixed
        padded = F.pad(x.to(torch.promote_types(x.dtype, torch.float32)), (0, 0, width - 1, 0))
        y = sum(padded[:, tap : tap + length] * weight[:, tap] for tap in range(width))
        return (y + bias).to(x.dtype)

    @staticmethod
    def backward(ctx, dy):
        x, weight = ctx.saved_tensors
        (_, length, dim), width = x.shape, weight.shape[1]
        dy = dy.as_strided(x.shape, dy.stride() if ctx.fixed else (length * dim, dim, 1))
        dy = F.pad(dy.to(torch.promote_types(x.dtype, torch.float32)), (0, 0, 0, width - 1))
        ahead = [dy[:, width - 1 - tap :][:, :length] for tap in range(width)]
        dx = sum(block * weight[:, tap] for tap, block in enumerate(ahead))
        dw = torch.stack([(block * x).sum((0, 1)) for block in ahead], 1)
        return dx.to(x.dtype), dw.to(weight.dtype), dy.sum((0, 1)).to(weight.dtype), None


def bad(x, weight, bias):
    return _Conv.apply(x, weight, bias, False)


def ok(x, weight, bias):
    return _Conv.apply(x, weight, bias, True)


def example():
    return tuple(torch.randn(shape, requires_grad=True) for shape in ((2, 64, 128), (128, 4), (128,)))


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
    args, sliced = example(), torch.randn(2, 64, 384)[..., :128]
    for fn, dy, right in ((ok, sliced.contiguous(), True), (ok, sliced, True), (bad, sliced, False)):
        pairs = zip(_run(fn, args, dy), _run(reference, args, dy, torch.float64))
        assert all(torch.allclose(a, b, atol=1e-4, rtol=1e-4) for a, b in pairs) == right
