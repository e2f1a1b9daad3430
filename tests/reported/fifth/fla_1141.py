"""fla-org/flash-linear-attention#1141: when the input is shorter than the state, the causal convolution's backward
takes the final state's gradient from the wrong slots, and drops the part that passes on to the initial state.

Chosen: a state of width - 1 slots (upstream keeps one more, which the convolution never reads); no bias or activation.
"""

import torch


def reference(x, weight, state):
    length = x.shape[1]
    full = torch.cat([state.mT, x], 1)
    y = (full.unfold(1, weight.shape[1], 1) * weight).sum(-1)
    return y, full[:, length:].mT


class _Conv(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, state, fixed):
        batch, length, dim = x.shape
        width = weight.shape[1]
        assert x.dtype == weight.dtype == state.dtype and x.dtype in (torch.float16, torch.bfloat16, torch.float32)
        assert weight.shape == (dim, width) and state.shape == (batch, dim, width - 1) and length > 0
        ctx.save_for_backward(x, weight, state)
        ctx.fixed = fixed
        full = torch.cat([state.mT, x], 1).float()
        y = sum(full[:, w : w + length] * weight[:, w].float() for w in range(width))
        return y.to(x.dtype), full[:, length:].mT.to(x.dtype).contiguous()

    @staticmethod
    def backward(ctx, dy, dfinal):
        x, weight, state = ctx.saved_tensors
        length, slots = x.shape[1], state.shape[2]
        full, dy, dfinal = torch.cat([state.mT, x], 1).float(), dy.float(), dfinal.float().mT
        dfull, dweight = torch.zeros(full.shape), torch.zeros(weight.shape)
        for w in range(slots + 1):
            dfull[:, w : w + length] += dy * weight[:, w].float()
            dweight[:, w] = (dy * full[:, w : w + length]).sum((0, 1))
        if ctx.fixed:
            dfull[:, length:] += dfinal
        else:
            first = max(0, length - slots)
            dfull[:, slots + first :] += dfinal[:, : length - first]
        dfull = dfull.to(x.dtype)
        return dfull[:, slots:], dweight.to(x.dtype), dfull[:, :slots].mT, None


def bad(x, weight, state):
    return _Conv.apply(x, weight, state, False)


def ok(x, weight, state):
    return _Conv.apply(x, weight, state, True)


def example():
    return tuple(torch.randn(shape, requires_grad=True) for shape in ((2, 64, 128), (128, 4), (2, 128, 3)))


def trigger():
    def right(kernel, args):
        wide = [a.detach().double().requires_grad_() for a in args]
        got, want = kernel(*args), reference(*wide)
        grads = [torch.randn_like(g) for g in got]
        got += torch.autograd.grad(got, args, grads)
        want += torch.autograd.grad(want, wide, [g.double() for g in grads])
        return all(torch.allclose(g.double(), w, rtol=1e-4, atol=1e-4) for g, w in zip(got, want))

    torch.manual_seed(0)
    args = example()
    assert right(ok, args)
    args = torch.randn(2, 2, 128, requires_grad=True), *args[1:]
    assert right(ok, args) and not right(bad, args)
