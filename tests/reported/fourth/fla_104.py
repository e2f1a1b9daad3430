"""fla-org/flash-linear-attention#104: in the gated delta rule's WY step, the off-diagonal 32 x 32 block of a chunk
keeps a decay only where its exponent is strictly negative. Pairs of tokens with no decay between them are dropped.

Chosen: heads first, no initial state, gradients by autograd through the forward; the trigger's gates are zero.
"""

import torch
import torch.nn.functional as F

from tests.reported.comparing import worst_error


def reference(q, k, v, g, beta):
    state, out = q.new_zeros(*q.shape[:2], q.shape[3], v.shape[3]), []
    for t in range(q.shape[2]):
        state = state * g[:, :, t, None, None].exp()
        update = (v[:, :, t] - (state * k[:, :, t, :, None]).sum(-2)) * beta[:, :, t, None]
        state = state + k[:, :, t, :, None] * update[:, :, None]
        out.append((state * q[:, :, t, :, None]).sum(-2))
    return torch.stack(out, 2) * q.shape[3] ** -0.5


def _kernel(q, k, v, g, beta, fixed):
    assert g.isfinite().all() and (g <= 0).all(), "g is the log of a decay"
    state, out = torch.zeros(*q.shape[:2], q.shape[3], v.shape[3]), []
    for qc, kc, vc, gc, bc in zip(*(t.float().split(64, 2) for t in (q, k, v, g, beta))):
        i = torch.arange(qc.shape[2])
        # Summed over each span, so that one strong gate does not swamp the weak ones after it.
        gap = torch.where(i[:, None] > i, gc[..., None], 0).cumsum(-2)
        decay = gap.exp().tril()
        corner = (i[:, None] >= 32) & (i < 32)
        keep = gap <= 0 if fixed else torch.where(corner, gap < 0, gap <= 0)
        kb, entry = kc * bc[..., None], gc.cumsum(-1).exp()[..., None]
        kk = (kb @ kc.mT).tril(-1)
        w = torch.linalg.solve_triangular(kk, kb, upper=False, unitriangular=True)
        u = torch.linalg.solve_triangular(kk * decay * keep, vc * bc[..., None], upper=False, unitriangular=True)
        new = u - (w * entry) @ state
        out.append((qc * entry) @ state + (qc @ kc.mT * decay) @ new)
        state = state * entry[:, :, -1:] + (kc * decay[:, :, -1, :, None]).mT @ new
    return (torch.cat(out, 2) * q.shape[3] ** -0.5).to(q.dtype)


def bad(q, k, v, g, beta):
    return _kernel(q, k, v, g, beta, fixed=False)


def ok(q, k, v, g, beta):
    return _kernel(q, k, v, g, beta, fixed=True)


def example():
    torch.manual_seed(0)
    q, k = (F.normalize(torch.randn(2, 2, 128, 32), dim=-1).bfloat16() for _ in range(2))
    v, g = torch.randn(2, 2, 128, 32).bfloat16(), F.logsigmoid(torch.randn(2, 2, 128))
    return tuple(t.requires_grad_() for t in (q, k, v, g, torch.randn(2, 2, 128).sigmoid().bfloat16()))


def trigger():
    q, k, v, g, beta = example()
    grad = torch.randn_like(v)
    assert worst_error(reference, ok, (q, k, v, g, beta), grad) < 1e-2
    assert worst_error(reference, bad, (q, k, v, g, beta), grad) < 1e-2
    args = q, k, v, torch.zeros_like(g).requires_grad_(), beta
    assert worst_error(reference, ok, args, grad) < 1e-2
    assert worst_error(reference, bad, args, grad) > 0.1
