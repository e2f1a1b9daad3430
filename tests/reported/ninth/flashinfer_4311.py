"""flashinfer-ai/flashinfer#4311: the gated delta rule's prefill decays the carried state by the running product of the
gates at a position taken from each thread's own fragment: 57, 59, 61 or 63. Only the last is the end of the block, so
three quarters of the state decay too little.

Chosen: dense batches, heads first; the four threads own alternate pairs of key channels; q and k are normalised in the
kernel; the state starts at zero and is returned in fp32.
"""

import torch
from torch.nn.functional import normalize, pad

from tests.reported.comparing import outputs_agree

BLOCK = 64


def reference(q, k, v, alpha, beta):
    dtype = v.dtype
    q, k, v = (a.to(alpha.dtype) for a in (q, k, v))
    q, k = normalize(q, dim=-1), normalize(k, dim=-1)
    state, out = q.new_zeros(*q.shape[:2], q.shape[-1], v.shape[-1]), []
    for t in range(q.shape[2]):
        state = state * alpha[:, :, t, None, None]
        change = (v[:, :, t, None] - k[:, :, t, None] @ state) * beta[:, :, t, None, None]
        state = state + k[:, :, t, :, None] * change
        out.append(q[:, :, t, None] @ state)
    return torch.cat(out, 2).to(dtype), state


def _kernel(q, k, v, alpha, beta, fixed):
    assert q.ndim == 4 and q.shape == k.shape and q.shape[:3] == v.shape[:3] == alpha.shape == beta.shape
    assert q.numel() > 0 and all(((a >= 0) & (a <= 1)).all() for a in (alpha, beta))
    length, dim, dtype = q.shape[2], q.shape[3], v.dtype
    tail = (0, 0, 0, -length % BLOCK)
    q, k = (pad(normalize(a.float(), dim=-1), tail) for a in (q, k))
    v, beta = pad(v.float(), tail), pad(beta.float()[..., None], tail)
    alpha = pad(alpha.float()[..., None], tail, value=1.0)
    end = torch.full((dim,), BLOCK - 1) if fixed else BLOCK - 7 + torch.arange(dim) // 2 % 4 * 2
    below = torch.ones(BLOCK, BLOCK, dtype=torch.bool).tril(-1)
    state, out = torch.zeros(*q.shape[:2], dim, v.shape[-1]), []
    for qc, kc, vc, ac, bc in zip(*(a.split(BLOCK, 2) for a in (q, k, v, alpha, beta)), strict=True):
        running, decay = ac.cumprod(2), torch.where(below, ac, 1.0).cumprod(2).tril()
        rhs = bc * (vc - running * (kc @ state))
        change = torch.linalg.solve_triangular(bc * decay * (kc @ kc.mT), rhs, upper=False, unitriangular=True)
        out.append(running * (qc @ state) + (decay * (qc @ kc.mT)) @ change)
        state = state * running[:, :, end] + (kc * decay[:, :, -1, :, None]).mT @ change
    return torch.cat(out, 2)[:, :, :length].to(dtype), state


def bad(q, k, v, alpha, beta):
    return _kernel(q, k, v, alpha, beta, fixed=False)


def ok(q, k, v, alpha, beta):
    return _kernel(q, k, v, alpha, beta, fixed=True)


def example():
    torch.manual_seed(0)
    q, k, v = (torch.randn(1, 2, 128, 64).half() for _ in range(3))
    return q, k, v, torch.rand(1, 2, 128), torch.rand(1, 2, 128)


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 2e-3)


def trigger():
    assert _right(ok, example())
    q, k, v = (torch.randn(1, 1, 192, 128).half() for _ in range(3))
    args = q, k, v, 0.99 + 0.01 * torch.rand(1, 1, 192), 0.99 + 0.01 * torch.rand(1, 1, 192)
    assert _right(ok, args)
    assert not _right(bad, args)
