"""fla-org/flash-linear-attention#594: linear attention's normaliser takes the running sum of the keys over the
second-last axis, which in the [batch, time, head, dim] layout is the heads and not time.

Chosen: normalisation always on, so queries and keys are non-negative features; gradients by autograd.
"""

import torch
import torch.nn.functional as F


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


def _error(fn, args, grad):
    """The worst relative error over the output and the gradients."""
    wide = [a.detach().double().requires_grad_(a.requires_grad) if a.is_floating_point() else a for a in args]
    results = []
    for f, xs in ((fn, args), (reference, wide)):
        out = f(*xs)
        results.append([out, *torch.autograd.grad(out, [x for x in xs if x.requires_grad], grad.to(out.dtype))])
    return torch.stack([(a - b).abs().max() / b.abs().max() for a, b in zip(*results)]).max().item()


def trigger():
    args = example()
    grad = torch.randn_like(args[2])
    assert _error(ok, args, grad) < 1e-4
    assert _error(bad, args, grad) > 0.1
