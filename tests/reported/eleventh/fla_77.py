"""fla-org/flash-linear-attention#77: chunked RWKV6 factors the decay between two sub-blocks at the later one's first
token, counting that token's own decay. The queries' cumulative decay leaves it out, so the first query's exponent is
positive, and overflows when the log decay is very negative.

Chosen: heads first; chunks of 64 and sub-blocks of 16; no initial state; autograd supplies the backward; fp32.
"""

import torch

from tests.reported.comparing import gradients_agree

CHUNK, SUB = 64, 16


def reference(q, k, v, w, u):
    state, out = q.new_zeros(*q.shape[:2], q.shape[-1], v.shape[-1]), []
    for t in range(q.shape[2]):
        outer = k[:, :, t, :, None] * v[:, :, t, None, :]
        out.append(q[:, :, t, None] @ (state + u[..., None] * outer) * q.shape[-1] ** -0.5)
        state = state * w[:, :, t, :, None].exp() + outer
    return torch.cat(out, 2)


def _before(w):
    """The sum over the earlier tokens."""
    return torch.cat([torch.zeros_like(w[..., :1, :]), w[..., :-1, :]], -2).cumsum(-2)


def _after(w):
    return _before(w.flip(-2)).flip(-2)


def _diagonal(q, k, v, w, u):
    later = torch.ones(q.shape[2], q.shape[2]).triu(1)[..., None]
    decay = _before(w[:, :, None] * later).exp() * later
    scores = (k[:, :, :, None] * decay * q[:, :, None]).sum(-1).mT
    return scores @ v + (q * u[:, None] * k).sum(-1, keepdim=True) * v


def _kernel(q, k, v, w, u, fixed):
    assert q.ndim == 4 and q.shape == k.shape == w.shape and q.shape[:3] == v.shape[:3] and q.shape[2] > 0
    assert u.shape == (q.shape[1], q.shape[3])
    assert (w <= 0).all() and w.isfinite().all(), "w holds logarithms of decays"
    state, out = torch.zeros(*q.shape[:2], q.shape[-1], v.shape[-1]), []
    for qc, kc, vc, wc in zip(*(a.float().split(CHUNK, 2) for a in (q, k, v, w)), strict=True):
        within = []
        for start in range(0, qc.shape[2], SUB):
            qs, ks, vs, ws = (a[:, :, start : start + SUB] for a in (qc, kc, vc, wc))
            part = _diagonal(qs, ks, vs, ws, u.float())
            if start:
                pivot = 0 if fixed else ws[:, :, :1]
                keys = kc[:, :, :start] * (_after(wc[:, :, :start]) + pivot).exp()
                part = part + (qs * (_before(ws) - pivot).exp()) @ keys.mT @ vc[:, :, :start]
            within.append(part)
        out.append(torch.cat(within, 2) + qc * _before(wc).exp() @ state)
        state = state * wc.sum(2).exp()[..., None] + (kc * _after(wc).exp()).mT @ vc
    return (torch.cat(out, 2) * q.shape[-1] ** -0.5).to(v.dtype)


def bad(q, k, v, w, u):
    return _kernel(q, k, v, w, u, fixed=False)


def ok(q, k, v, w, u):
    return _kernel(q, k, v, w, u, fixed=True)


def example():
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, 2, 64, 16, requires_grad=True) for _ in range(3))
    w = torch.nn.functional.logsigmoid(torch.randn(2, 2, 64, 16)).requires_grad_()
    return q, k, v, w, torch.randn(2, 16, requires_grad=True)


def trigger():
    assert gradients_agree(reference, ok, example(), 1e-3)
    q, k, v = (torch.randn(1, 2, 90, 8, requires_grad=True) for _ in range(3))
    w = -(3 * torch.randn(1, 2, 90, 8) + 2).exp()
    args = q, k, v, w.requires_grad_(), torch.randn(2, 8, requires_grad=True)
    assert gradients_agree(reference, ok, args, 1e-3)
    assert not gradients_agree(reference, bad, args, 1e-3)
