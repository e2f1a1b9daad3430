"""fla-org/flash-linear-attention#1138: the kernel for the gradient of causal_conv1d's initial state takes the last
stride of dy to be one, and addresses the dense pre-activation with dy's other strides.

Chosen: the fault is as the fix (#1139) shows it; sequences of equal length and no final state; memory beyond a tensor's
storage reads as zero.
"""

import torch
import torch.nn.functional as F


def reference(x, weight, bias, initial_state, activation="silu"):
    y = F.conv1d(torch.cat([initial_state[..., 1:], x.mT], -1), weight[:, None], bias, groups=x.shape[2]).mT
    return F.silu(y) if activation else y


def _load(tensor, shape, strides):
    stored = tensor.untyped_storage().nbytes() // tensor.element_size() - tensor.storage_offset()
    n, t, d = (torch.arange(size) * stride for size, stride in zip(shape, strides))
    at = n[:, None, None] + t[:, None] + d
    return tensor.as_strided((stored,), (1,))[at.clamp(max=stored - 1)].where(at < stored, 0).float()


def _silu_slope(y):
    return y.sigmoid() * (1 + y * (1 - y.sigmoid()))


def _windows(x, initial_state):
    return torch.cat([initial_state[..., 1:].mT, x], 1).float().unfold(1, initial_state.shape[2], 1)


class _Conv(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias, initial_state, activation, fixed):
        y = ((_windows(x, initial_state) * weight.float()).sum(-1) + bias.float()).contiguous()
        ctx.save_for_backward(x, weight, initial_state, y)
        ctx.activation, ctx.fixed = activation, fixed
        return (F.silu(y) if activation else y).to(x.dtype, copy=True)

    @staticmethod
    def backward(ctx, dy):
        x, weight, initial_state, y = ctx.saved_tensors
        (batch, length, dim), width = x.shape, weight.shape[1]
        inner = dy.float() * _silu_slope(y) if ctx.activation else dy.float()
        dx = (F.pad(inner, (0, 0, 0, width - 1)).unfold(1, width, 1) * weight.float().flip(1)).sum(-1)
        dweight = (_windows(x, initial_state) * inner[..., None]).sum((0, 1))

        shape = (batch, min(width - 1, length), dim)
        assumed = (*dy.stride()[:2], 1)
        head = _load(dy, shape, dy.stride() if ctx.fixed else assumed)
        if ctx.activation:
            head = head * _silu_slope(_load(y, shape, y.stride() if ctx.fixed else assumed))
        dstate = torch.zeros(batch, dim, width, dtype=torch.float32)
        for t in range(shape[1]):
            dstate[..., t + 1 :] += head[:, t, :, None] * weight[:, : width - 1 - t].float()
        return dx, dweight, inner.sum((0, 1)), dstate, None, None


def _kernel(x, weight, bias, initial_state, activation, fixed):
    assert activation in (None, "silu", "swish") and x.numel() > 0
    assert initial_state.shape == (x.shape[0], *weight.shape) and weight.shape[:1] == bias.shape == x.shape[2:]
    return _Conv.apply(x, weight, bias, initial_state, activation, fixed)


def bad(x, weight, bias, initial_state, activation="silu"):
    return _kernel(x, weight, bias, initial_state, activation, fixed=False)


def ok(x, weight, bias, initial_state, activation="silu"):
    return _kernel(x, weight, bias, initial_state, activation, fixed=True)


def example():
    torch.manual_seed(0)
    return tuple(torch.randn(shape, requires_grad=True) for shape in ((2, 64, 32), (32, 4), (32,), (2, 32, 4)))


def _right(kernel, args, upstream=None):
    wide = [a.detach().double().requires_grad_(a.requires_grad) if a.is_floating_point() else a for a in args]
    got, want = kernel(*args), reference(*wide)
    upstream = torch.randn_like(got) if upstream is None else upstream
    got = (got, *torch.autograd.grad(got, [a for a in args if a.requires_grad], upstream))
    want = (want, *torch.autograd.grad(want, [a for a in wide if a.requires_grad], upstream.double()))
    return all(torch.allclose(a.double(), b, rtol=1e-4, atol=1e-4) for a, b in zip(got, want))


def trigger():
    assert _right(ok, example())
    upstream = torch.randn(2, 64, 96)[..., :32]  # as a fused QKV consumer hands it back
    assert _right(ok, example(), upstream)
    assert not _right(bad, example(), upstream)
