"""fla-org/flash-linear-attention#774: the part of the causal convolution's weight gradient that comes from the initial
state reads the first W - 1 rows of the upstream gradient without bounding them by the sequence's length. A shorter
sequence takes in the rows that follow it.

Chosen: only this fault of the report's two, on one rank; fp32; no bias or activation; zeros follow the last row;
autograd supplies all but the state's part of the backward.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F

from tests.reported.comparing import worst_error


def reference(x, weight, state, cu_seqlens):
    pieces = x[0].split(cu_seqlens.diff().tolist())
    joined = (torch.cat([past[:, 1:], piece.T], 1) for past, piece in zip(state, pieces, strict=True))
    return torch.cat([F.conv1d(piece, weight[:, None], groups=len(weight)).T for piece in joined])[None]


class _FromState(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight, state, spans, fixed):
        ctx.save_for_backward(weight, state)
        ctx.spans, ctx.fixed = spans, fixed
        out = torch.zeros(spans[-1][1], len(weight))
        for past, (a, b) in zip(state, spans, strict=True):
            for t in range(min(weight.shape[1] - 1, b - a)):
                out[a + t] = (past[:, t + 1 :] * weight[:, : -t - 1]).sum(-1)
        return out

    @staticmethod
    def backward(ctx, dy):
        weight, state = ctx.saved_tensors
        dw, dstate = torch.zeros_like(weight), torch.zeros_like(state)
        dy = F.pad(dy, (0, 0, 0, weight.shape[1]))[..., None]
        for n, (a, b) in enumerate(ctx.spans):
            for t in range(weight.shape[1] - 1):
                if t < b - a:
                    dstate[n, :, t + 1 :] += dy[a + t] * weight[:, : -t - 1]
                if t < b - a or not ctx.fixed:
                    dw[:, : -t - 1] += dy[a + t] * state[n, :, t + 1 :]
        return dw, dstate, None, None


def _kernel(x, weight, state, cu_seqlens, fixed):
    assert x.ndim == 3 and len(x) == 1 and weight.ndim == 2 and x.shape[2] == len(weight) and weight.numel()
    assert cu_seqlens[0] == 0 and cu_seqlens[-1] == x.shape[1] > 0 and (cu_seqlens.diff() > 0).all()
    assert state.shape == (len(cu_seqlens) - 1, *weight.shape)
    spans, width, weight = list(pairwise(cu_seqlens.tolist())), weight.shape[1], weight.float()
    windows = torch.cat([F.pad(x[0, a:b].float(), (0, 0, width - 1, 0)).unfold(0, width, 1) for a, b in spans])
    return ((windows * weight).sum(-1) + _FromState.apply(weight, state.float(), spans, fixed))[None].to(x.dtype)


def bad(x, weight, state, cu_seqlens):
    return _kernel(x, weight, state, cu_seqlens, fixed=False)


def ok(x, weight, state, cu_seqlens):
    return _kernel(x, weight, state, cu_seqlens, fixed=True)


def example():
    torch.manual_seed(0)
    x, weight, state = (torch.randn(shape, requires_grad=True) for shape in ((1, 128, 32), (32, 4), (3, 32, 4)))
    return x, weight, state, torch.tensor([0, 40, 90, 128], dtype=torch.int32)


def trigger():
    args = example()
    grad = torch.randn_like(args[0])
    assert worst_error(reference, ok, args, grad) < 1e-5
    args = *args[:3], torch.tensor([0, 1, 90, 128], dtype=torch.int32)
    assert worst_error(reference, ok, args, grad) < 1e-5
    assert worst_error(reference, bad, args, grad) > 1e-2
