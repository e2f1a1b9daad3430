"""fla-org/flash-linear-attention#1140: the backward pass of the causal convolution clamps the first token of the
final state at zero, so a chunk shorter than W - 1 takes its gradient from the wrong slots. It also drops the gradient
of the initial-state slots that such a chunk leaves in the final state.

Chosen: no bias or activation. The final state's slot 0, which no later output reads, is routed rightly in both twins.
"""

import torch
import torch.nn.functional as F

from tests.reported.comparing import gradients_agree


def reference(x, weight, initial_state):
    channels, width = weight.shape
    history = torch.cat([initial_state, x.mT], -1)
    return F.conv1d(history[..., 1:], weight[:, None], groups=channels).mT, history[..., -width:]


class _Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, initial_state, fixed):
        ctx.save_for_backward(x, weight, initial_state)
        ctx.fixed = fixed
        length, width = x.shape[1], weight.shape[1]
        assert length > 0 and initial_state.shape[-1] == width
        history = torch.cat([initial_state.mT.float(), x.float()], 1)
        y = sum(history[:, w + 1 : w + 1 + length] * weight[:, w].float() for w in range(width))
        return y.to(x.dtype), history[:, -width:].mT.contiguous().to(x.dtype)

    @staticmethod
    def backward(ctx, dy, dfinal):
        x, weight, initial_state = ctx.saved_tensors
        length, width = x.shape[1], weight.shape[1]
        dy, dfinal = dy.float(), dfinal.float()
        history = torch.cat([initial_state.mT.float(), x.float()], 1)
        dhistory, dweight = torch.zeros_like(history), torch.zeros(weight.shape)
        for w in range(width):
            dhistory[:, w + 1 : w + 1 + length] += dy * weight[:, w].float()
            dweight[:, w] = (dy * history[:, w + 1 : w + 1 + length]).sum((0, 1))
        dhistory[:, length] += dfinal[..., 0]
        dinitial, dx = dhistory[:, :width].mT, dhistory[:, width:]
        start = length - (width - 1)
        if ctx.fixed:
            dinitial[..., length + 1 :] += dfinal[..., 1 : max(1, width - length)]
        else:
            start = max(0, start)
        for t in range(max(0, start), length):
            dx[:, t] += dfinal[..., t - start + 1]
        return dx.to(x.dtype), dweight.to(weight.dtype), dinitial.to(initial_state.dtype), None


def bad(x, weight, initial_state):
    return _Kernel.apply(x, weight, initial_state, False)


def ok(x, weight, initial_state):
    return _Kernel.apply(x, weight, initial_state, True)


def _inputs(length):
    torch.manual_seed(0)
    shapes = (2, length, 64), (64, 4), (2, 64, 4)
    return tuple(torch.randn(shape, dtype=torch.bfloat16, requires_grad=True) for shape in shapes)


def example():
    return _inputs(64)


def trigger():
    assert gradients_agree(reference, ok, example(), 1e-2)
    for length in (1, 2, 3, 4):
        assert gradients_agree(reference, bad, _inputs(length), 1e-2) == (length >= 3)
        assert gradients_agree(reference, ok, _inputs(length), 1e-2)
