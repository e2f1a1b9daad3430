"""fla-org/flash-linear-attention#875: normalised linear attention takes the running sum of the keys from a kernel that
has no backward, so the keys' gradient lacks the part that comes through the denominator.

Chosen: chunks of 64; no carried state; autograd supplies the rest of the backward; features are positive.
"""

import torch

from tests.reported.comparing import gradients_agree

CHUNK = 64


def reference(q, k, v):
    scores = torch.einsum("bthd,bshd->bhts", q * q.shape[-1] ** -0.5, k).tril()
    return torch.einsum("bhts,bshd->bthd", scores / (scores.sum(-1, keepdim=True) + 1e-10), v)


def _kernel(q, k, v, fixed):
    assert q.ndim == v.ndim == 4 and q.shape == k.shape and q.shape[:3] == v.shape[:3] and q.shape[1] > 0
    assert (q >= 0).all() and (k >= 0).all(), "normalising needs a non-negative feature map"
    queries, keys, values = (a.float().transpose(1, 2) for a in (q, k, v))
    queries = queries * q.shape[-1] ** -0.5
    state, out = torch.zeros(*keys.shape[:2], k.shape[-1], v.shape[-1]), []
    for qc, kc, vc in zip(*(a.split(CHUNK, 2) for a in (queries, keys, values)), strict=True):
        out.append((qc @ kc.mT).tril() @ vc + qc @ state)
        state = state + kc.mT @ vc
    running = (keys if fixed else keys.detach()).cumsum(2)
    return (torch.cat(out, 2) / ((queries * running).sum(-1, keepdim=True) + 1e-10)).transpose(1, 2).to(v.dtype)


def bad(q, k, v):
    return _kernel(q, k, v, fixed=False)


def ok(q, k, v):
    return _kernel(q, k, v, fixed=True)


def example():
    torch.manual_seed(0)
    q, k = ((torch.nn.functional.elu(torch.randn(2, 128, 2, 32)) + 1).requires_grad_() for _ in range(2))
    return q, k, torch.randn(2, 128, 2, 32, requires_grad=True)


def trigger():
    args = example()
    assert gradients_agree(reference, ok, args, 1e-3)
    assert not gradients_agree(reference, bad, args, 1e-3)
