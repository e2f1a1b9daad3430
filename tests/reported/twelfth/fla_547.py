"""fla-org/flash-linear-attention#547: the library moved its ops to tensors of batch, time, heads and channels, but the
fused chunk form of gated linear attention still takes the heads first. It runs its recurrence across the heads of each
token and disagrees with the other forms.

Chosen: the output alone, from a zero state; the fixed op swaps the two axes on the way in and out.
"""

import torch
from torch.nn.functional import logsigmoid

from tests.reported.comparing import outputs_agree

CHUNK = 16


def reference(q, k, v, g):
    dtype, wide = v.dtype, torch.promote_types(v.dtype, torch.float32)
    q, k, v, g = (a.to(wide) for a in (q, k, v, g))
    state, out = q.new_zeros(len(q), *q.shape[2:], v.shape[3]), []
    for t in range(q.shape[1]):
        state = state * g[:, t, :, :, None].exp() + k[:, t, :, :, None] * v[:, t, :, None]
        out.append((q[:, t, :, None] @ state)[:, :, 0] * q.shape[3] ** -0.5)
    return torch.stack(out, 1).to(dtype)


def _kernel(q, k, v, g, fixed):
    assert q.ndim == v.ndim == 4 and q.shape == k.shape == g.shape and q.shape[:3] == v.shape[:3] and q.numel() > 0
    assert (
        q.dtype == k.dtype == v.dtype and q.dtype in (torch.float16, torch.bfloat16, torch.float32) and (g <= 0).all()
    )
    dtype = v.dtype
    q, k, v, g = (a.float().transpose(1, 2) if fixed else a.float() for a in (q, k, v, g))
    state, out = q.new_zeros(*q.shape[:2], q.shape[3], v.shape[3]), []
    for qc, kc, vc, gc in zip(*(a.split(CHUNK, 2) for a in (q * q.shape[3] ** -0.5, k, v, g)), strict=True):
        below = torch.ones(qc.shape[2], qc.shape[2], dtype=torch.bool).tril(-1)[..., None]
        decay, running = torch.where(below, gc[:, :, :, None], 0).cumsum(2).exp(), gc.cumsum(2).exp()
        scores = (qc[:, :, :, None] * kc[:, :, None] * decay).sum(-1).tril()
        out.append((qc * running) @ state + scores @ vc)
        state = state * running[:, :, -1, :, None] + (kc * decay[:, :, -1]).mT @ vc
    out = torch.cat(out, 2).to(dtype)
    return out.transpose(1, 2).contiguous() if fixed else out


def bad(q, k, v, g):
    return _kernel(q, k, v, g, fixed=False)


def ok(q, k, v, g):
    return _kernel(q, k, v, g, fixed=True)


def example():
    torch.manual_seed(0)
    q, k, v, g = (torch.randn(2, 64, 4, 32) for _ in range(4))
    return q, k, v, logsigmoid(g)


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-4)


def trigger():
    assert _right(ok, example())
    args = example()
    assert _right(ok, args)
    assert not _right(bad, args)
