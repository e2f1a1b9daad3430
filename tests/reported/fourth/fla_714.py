"""fla-org/flash-linear-attention#714: the causal convolution's backward takes its stateless branch whenever no final
state is asked for. Given an initial state, it leaves out that state's gradient and its share of the weight's.

Chosen: swish, a bias, no residual and no final state; the state holds width - 1 columns; unwritten gradients are zero.
"""

import torch
import torch.nn.functional as F

from tests.reported.comparing import worst_error


def reference(x, weight, bias, state):
    return F.silu(F.conv1d(torch.cat([state, x.mT], 2), weight[:, None], bias, groups=len(weight))).mT


def _taps(x, weight, bias, state):
    joined = torch.cat([state.mT, x], 1).float()
    return bias.float() + sum(joined[:, i : i + x.shape[1]] * weight[:, i].float() for i in range(weight.shape[1]))


class _Conv(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias, state, fixed):
        assert state.shape == (len(x), x.shape[2], weight.shape[1] - 1)
        ctx.save_for_backward(x, weight, bias, state)
        ctx.fixed = fixed
        return F.silu(_taps(x, weight, bias, state)).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        x, weight, bias, state = ctx.saved_tensors
        length, width = x.shape[1], weight.shape[1]
        y = _taps(x, weight, bias, state)
        dy = grad.float() * y.sigmoid() * (1 + y * (-y).sigmoid())
        dx, dw, dstate = torch.zeros(x.shape), torch.zeros(weight.shape), torch.zeros(state.shape)
        for shift in range(width):
            tap, head = width - 1 - shift, min(shift, length)
            dx[:, : length - head] += dy[:, head:] * weight[:, tap].float()
            dw[:, tap] = (dy[:, head:] * x[:, : length - head].float()).sum((0, 1))
            if ctx.fixed:  # the first rows reach back into the state
                dw[:, tap] += (dy[:, :head].mT * state[..., tap : tap + head].float()).sum((0, 2))
                dstate[..., tap : tap + head] += (dy[:, :head] * weight[:, tap].float()).mT
        return dx.to(x.dtype), dw.to(weight.dtype), dy.sum((0, 1)).to(bias.dtype), dstate.to(state.dtype), None


def bad(x, weight, bias, state):
    return _Conv.apply(x, weight, bias, state, False)


def ok(x, weight, bias, state):
    return _Conv.apply(x, weight, bias, state, True)


def example():
    torch.manual_seed(0)
    return tuple(torch.randn(shape, requires_grad=True) for shape in ((2, 64, 128), (128, 4), (128,), (2, 128, 3)))


def trigger():
    args = example()
    grad = torch.randn_like(args[0])
    assert worst_error(reference, ok, args, grad) < 1e-5
    assert worst_error(reference, bad, args, grad) > 0.1
