"""Scans and short causal convolutions, as state-space models use them."""

import torch
import torch.nn.functional as F

from . import Sound, sound
from .common import BF16, FP16, full, is_power_of_two, pad_to, randn, tiles, wide


def scan_affine(a, b):
    """Compose the maps h -> a * h + b along the last dimension, doubling the reach each round."""
    step = 1
    while step < a.shape[-1]:
        b = b + a * F.pad(b[..., :-step], (step, 0))
        a = a * F.pad(a[..., :-step], (step, 0), value=1.0)
        step *= 2
    return a, b


@sound
def selective_scan():
    def kernel(u, delta, A, B, C, D):
        """`u` and `delta` are (batch, dim, length), `A` is (dim, state), `B` and `C` are (batch, state, length)."""
        assert not (A > 0).any(), "the state must not grow"
        assert A.shape[1] <= 256, "at most 256 states"
        out, state = u.new_empty(u.shape), full(u, (*u.shape[:2], A.shape[1], 1))
        for chunk in tiles(u.shape[-1], 128):
            x, dt = wide(u[..., chunk]), F.softplus(wide(delta[..., chunk]))
            decay = (dt[:, :, None] * wide(A)[..., None]).exp()
            decay, h = scan_affine(decay, (dt * x)[:, :, None] * wide(B[:, None, :, chunk]))
            h = h + decay * state
            out[..., chunk] = ((h * wide(C[:, None, :, chunk])).sum(2) + x * wide(D)[:, None]).to(u.dtype)
            state = h[..., -1:]
        return out

    def reference(u, delta, A, B, C, D):
        x, dt, state, outs = u.float(), F.softplus(delta.float()), 0.0, []
        for xt, step, bt, ct in zip(*(t.unbind(-1) for t in (x, dt, B.float(), C.float())), strict=True):
            state = (step[..., None] * A).exp() * state + (step * xt)[..., None] * bt[:, None]
            outs.append((state * ct[:, None]).sum(-1))
        return (torch.stack(outs, -1) + x * D[:, None]).to(u.dtype)

    u, delta = (randn(2, 16, 64, dtype=BF16, grad=True) for _ in range(2))
    B, C = (randn(2, 8, 64, dtype=BF16, grad=True) for _ in range(2))
    return Sound(kernel, reference, (u, delta, (-randn(16, 8).exp()).requires_grad_(), B, C, randn(16, grad=True)))


class ChunkedCumsum(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, reverse, block):
        ctx.settings = (not reverse, block)
        local = pad_to(wide(x.flip(-1) if reverse else x), -1, block).unflatten(-1, (-1, block)).cumsum(-1)
        carry = F.pad(local[..., :-1, -1].cumsum(-1), (1, 0))
        out = (local + carry[..., None]).flatten(-2)[..., : x.shape[-1]]
        return x.new_empty(x.shape).copy_(out.flip(-1) if reverse else out)

    @staticmethod
    def backward(ctx, grad):
        return ChunkedCumsum.apply(grad, *ctx.settings), None, None


@sound
def chunked_cumsum():
    def kernel(x, reverse=False, block=64):
        assert is_power_of_two(block), "block size must be a power of two"
        return ChunkedCumsum.apply(x, reverse, block)

    def reference(x, reverse=False, block=64):
        return x.flip(-1).cumsum(-1).flip(-1) if reverse else x.cumsum(-1)

    def args(rows=8, length=256):
        return (randn(rows, length, grad=True),)

    return Sound(kernel, reference, args, {"reverse": False})


def convolve(padded, weight, bias):
    length = padded.shape[-1] - weight.shape[1] + 1
    acc = wide(bias)[:, None]
    for tap in range(weight.shape[1]):
        acc = acc + wide(padded[..., tap : tap + length]) * wide(weight[:, tap, None])
    return acc


class CausalConv(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias, initial_state, silu):
        ctx.save_for_backward(x, weight, bias, initial_state)
        ctx.silu = silu
        padded = torch.cat([initial_state, x], -1)
        y = convolve(padded, weight, bias)
        return (y * y.sigmoid() if silu else y).to(x.dtype), padded[..., x.shape[-1] :].clone()

    @staticmethod
    def backward(ctx, grad, grad_state):
        x, weight, bias, initial_state = ctx.saved_tensors
        padded, grad, length = wide(torch.cat([initial_state, x], -1)), wide(grad), x.shape[-1]
        if ctx.silu:
            y = convolve(padded, weight, bias)
            grad = grad * (y.sigmoid() * (1 + y * (-y).sigmoid()))
        d_padded, dw = F.pad(wide(grad_state), (length, 0)), torch.empty_like(weight)
        for tap in range(weight.shape[1]):
            d_padded[..., tap : tap + length] += grad * wide(weight[:, tap, None])
            dw[:, tap] = (grad * padded[..., tap : tap + length]).sum((0, 2))
        d_state, dx = d_padded.split([weight.shape[1] - 1, length], -1)
        return dx.to(x.dtype), dw, grad.sum((0, 2)).to(bias.dtype), d_state.to(initial_state.dtype), None


@sound
def causal_conv1d():
    def kernel(x, weight, bias, initial_state, silu=True):
        assert 2 <= weight.shape[1] <= 4, "widths of 2 to 4 only"
        assert initial_state.shape[-1] == weight.shape[1] - 1
        return CausalConv.apply(x, weight, bias, initial_state, silu)

    def reference(x, weight, bias, initial_state, silu=True):
        padded = torch.cat([initial_state, x], -1)
        y = F.conv1d(padded, weight[:, None], bias, groups=x.shape[1])
        return F.silu(y) if silu else y, padded[..., x.shape[-1] :]

    shapes = [(2, 32, 64), (32, 4), (32,), (2, 32, 3)]
    return Sound(kernel, reference, tuple(randn(*s, dtype=BF16, grad=True) for s in shapes), {"silu": True})


@sound
def causal_conv1d_update():
    def kernel(x, conv_state, weight, bias):
        """Shift one token into the window and convolve it."""
        assert conv_state.shape[-1] == weight.shape[1]
        out = x.new_empty(x.shape)
        for cols in tiles(x.shape[1], 256):
            window = torch.cat([conv_state[:, cols, 1:], x[:, cols, None]], -1)
            conv_state[:, cols] = window
            y = convolve(window, weight[cols], bias[cols])[..., 0]
            out[:, cols] = y * y.sigmoid()
        return out

    def reference(x, conv_state, weight, bias):
        conv_state.copy_(conv_state.roll(-1, -1))
        conv_state[..., -1] = x
        return F.silu((conv_state * weight).sum(-1) + bias).to(x.dtype)

    args = tuple(randn(*shape, dtype=FP16) for shape in [(4, 64), (4, 64, 4), (64, 4), (64,)])
    return Sound(kernel, reference, args, options={"in_place": ["conv_state"]})
