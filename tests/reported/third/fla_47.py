"""fla-org/flash-linear-attention#47: the backward pass of fused chunked linear attention builds the state's gradient
from unscaled queries. It makes up for that in dk but not in dv, whose share from later chunks lacks the scale.

Chosen: no initial or final state, and no normalisation.
"""

import torch

from tests.reported.comparing import gradients_agree

CHUNK = 64


def reference(q, k, v, scale):
    return ((q * scale) @ k.mT).tril() @ v


def _chunks(length):
    return [(..., slice(start, start + CHUNK), slice(None)) for start in range(0, length, CHUNK)]


class _Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, scale, fixed):
        ctx.save_for_backward(q, k, v)
        ctx.scale, ctx.fixed = scale, fixed
        out = torch.empty(v.shape, dtype=v.dtype)
        state = torch.zeros(*q.shape[:2], q.shape[-1], v.shape[-1])
        for c in _chunks(q.shape[2]):
            qc, kc, vc = q[c].float() * scale, k[c].float(), v[c].float()
            out[c] = (qc @ kc.mT).tril() @ vc + qc @ state
            state += kc.mT @ vc
        return out

    @staticmethod
    def backward(ctx, do):
        dq, dk, dv = (torch.empty(t.shape, dtype=t.dtype) for t in ctx.saved_tensors)
        q, k, v, do = (t.float() for t in (*ctx.saved_tensors, do))
        state = torch.zeros(*q.shape[:2], q.shape[-1], v.shape[-1])
        for c in _chunks(q.shape[2]):
            dq[c] = ((do[c] @ v[c].mT).tril() @ k[c] + do[c] @ state.mT) * ctx.scale
            state += k[c].mT @ v[c]
        early, late = (ctx.scale, 1.0) if ctx.fixed else (1.0, ctx.scale)
        dstate = torch.zeros_like(state)
        for c in reversed(_chunks(q.shape[2])):
            qc = q[c] * early
            dk[c] = ((v[c] @ do[c].mT).triu() @ qc + v[c] @ dstate.mT) * late
            dv[c] = (k[c] @ qc.mT * late).triu() @ do[c] + k[c] @ dstate
            dstate += qc.mT @ do[c]
        return dq, dk, dv, None, None


def bad(q, k, v, scale):
    return _Kernel.apply(q, k, v, scale, False)


def ok(q, k, v, scale):
    return _Kernel.apply(q, k, v, scale, True)


def example():
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, 2, 128, 32, dtype=torch.bfloat16, requires_grad=True) for _ in range(3))
    return q, k, v, 1.0


def trigger():
    assert gradients_agree(reference, ok, example(), 1e-2)
    args = (*example()[:3], 32**-0.5)
    assert not gradients_agree(reference, bad, args, 1e-2)
    assert gradients_agree(reference, ok, args, 1e-2)
