"""fla-org/flash-linear-attention#594: linear attention's normaliser takes the running sum of the keys over the
second-last axis, which in the [batch, time, head, dim] layout is the heads and not time.

Chosen: normalisation always on, so queries and keys are non-negative features; gradients by autograd.
"""

import torch
import torch.nn.functional as F

from tests.reported.comparing import worst_error


def reference(q, k, v):
    scores = torch.einsum("bthd,bshd->bhts", q * q.shape[-1] ** -0.5, k).tril()
    return torch.einsum("bhts,bshd->bthd", scores / (scores.sum(-1, keepdim=True) + 1e-10), v)


def _kernel(q, k, v, fixed):
    assert (q >= 0).all() and (k >= 0).all(), "normalisation needs a non-negative feature map"
    dtype = q.dtype
    q, k, v = q.float() * q.shape[-1] ** -0.5, k.float(), v.float()
    state, out = torch.zeros(len(q), q.shape[2], q.shape[3], v.shape[3]), []
    for qc, kc, vc in zip(*(t.transpose(1, 2).split(64, 2) for t in (q, k, v))):
        out.append(qc @ state + (qc @ kc.mT).tril() @ vc)
        state = state + kc.mT @ vc
    total = (q * k.cumsum(1 if fixed else -2)).sum(-1, keepdim=True)
    return (torch.cat(out, 2).transpose(1, 2) / (total + 1e-10)).to(dtype)


def bad(q, k, v):
    return _kernel(q, k, v, fixed=False)


def ok(q, k, v):
    return _kernel(q, k, v, fixed=True)


def example():
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, 128, 4, 32) for _ in range(3))
    return tuple(t.requires_grad_() for t in (F.elu(q) + 1, F.elu(k) + 1, v))


def trigger():
    args = example()
    grad = torch.randn_like(args[2])
    assert worst_error(reference, ok, args, grad) < 1e-4
    assert worst_error(reference, bad, args, grad) > 0.1
