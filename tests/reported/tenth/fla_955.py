"""fla-org/flash-linear-attention#955: the backward of the causal convolution allocates a partial weight gradient for
each chunk of each batch row, and sums them all. With cu_seqlens the chunks already span the batch and only the first
set of slots is written, so with more than one batch row the weight gradient takes in uninitialised memory.

Chosen: chunks of 64; no bias or activation; uninitialised memory holds ones.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F

from tests.reported.comparing import worst_error

CHUNK = 64


def reference(x, weight, cu_seqlens):
    pieces = x.flatten(0, 1).split(cu_seqlens.diff().tolist())
    padded = (F.pad(piece.T, (weight.shape[1] - 1, 0)) for piece in pieces)
    return torch.cat([F.conv1d(piece, weight[:, None], groups=len(weight)).T for piece in padded]).reshape(x.shape)


def _windows(x, width):
    return F.pad(x.float(), (0, 0, width - 1, 0)).unfold(0, width, 1)


class _Conv(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, spans, fixed):
        ctx.save_for_backward(x, weight)
        ctx.spans, ctx.fixed = spans, fixed
        out = [(_windows(x.flatten(0, 1)[a:b], weight.shape[1]) * weight.float()).sum(-1) for a, b in spans]
        return torch.cat(out).reshape(x.shape).to(x.dtype)

    @staticmethod
    def backward(ctx, dy):
        x, weight = ctx.saved_tensors
        dy, width, dx, partials = dy.flatten(0, 1).float(), weight.shape[1], [], []
        for a, b in ctx.spans:
            dx.append((_windows(dy[a:b].flip(0), width) * weight.float()).sum(-1).flip(0))
            terms = _windows(x.flatten(0, 1)[a:b], width) * dy[a:b, :, None]
            partials += [chunk.sum(0) for chunk in terms.split(CHUNK)]
        slots = torch.ones(len(partials) * (1 if ctx.fixed else len(x)), *weight.shape)
        slots[: len(partials)] = torch.stack(partials)
        return torch.cat(dx).reshape(x.shape).to(x.dtype), slots.sum(0).to(weight.dtype), None, None


def _kernel(x, weight, cu_seqlens, fixed):
    assert x.ndim == 3 and weight.ndim == 2 and x.shape[2] == len(weight) and x.numel() and weight.numel()
    assert cu_seqlens[0] == 0 and cu_seqlens[-1] == x.shape[0] * x.shape[1] and (cu_seqlens.diff() > 0).all()
    return _Conv.apply(x, weight, list(pairwise(cu_seqlens.tolist())), fixed)


def bad(x, weight, cu_seqlens):
    return _kernel(x, weight, cu_seqlens, fixed=False)


def ok(x, weight, cu_seqlens):
    return _kernel(x, weight, cu_seqlens, fixed=True)


def example():
    torch.manual_seed(0)
    x, weight = (torch.randn(shape).bfloat16().requires_grad_() for shape in ((1, 128, 32), (32, 4)))
    return x, weight, torch.tensor([0, 40, 90, 128], dtype=torch.int32)


def trigger():
    x, weight, _ = args = example()
    grad = torch.randn_like(x)
    assert worst_error(reference, ok, args, grad) < 1e-2
    args = x.detach().view(2, 64, 32).requires_grad_(), weight, torch.tensor([0, 64, 128], dtype=torch.int32)
    assert worst_error(reference, ok, args, grad.view(2, 64, 32)) < 1e-2
    assert worst_error(reference, bad, args, grad.view(2, 64, 32)) > 3e-2
