"""fla-org/flash-linear-attention#37: the chunked RWKV6 backward rounds the scaled query to bf16, and rounds it again
once it is decayed, before the product that builds the state's gradient. That gradient strays from the recurrent
kernel's; the fix hands this kernel fp32 copies of its operands.

Chosen: only the kernel for the initial state's gradient, as a forward op, with heads first and no gradient from the
final state. The fault is one of precision, and shows where the terms of a sum cancel.
"""

import torch
from torch.nn.functional import logsigmoid

from tests.reported.comparing import outputs_agree

CHUNK = 64


def reference(q, w, do):
    wide = torch.promote_types(q.dtype, torch.float32)
    grad = torch.zeros(*q.shape[:2], q.shape[3], do.shape[3], dtype=wide)
    for t in reversed(range(q.shape[2])):
        query = q[:, :, t, :, None].to(wide) * q.shape[3] ** -0.5
        grad = grad * w[:, :, t, :, None].to(wide).exp() + query * do[:, :, t, None].to(wide)
    return grad.to(q.dtype)


def _kernel(q, w, do, fixed):
    assert q.ndim == do.ndim == 4 and q.shape == w.shape and q.shape[:3] == do.shape[:3] and q.numel() > 0
    assert q.dtype == do.dtype and q.dtype in (torch.float16, torch.bfloat16, torch.float32) and (w <= 0).all()
    operand = torch.float32 if fixed else q.dtype
    grad = torch.zeros(*q.shape[:2], q.shape[3], do.shape[3])
    for qc, wc, dc in reversed(list(zip(*(a.float().split(CHUNK, 2) for a in (q, w, do)), strict=True))):
        running = wc.cumsum(2)
        before = torch.cat([torch.zeros_like(wc[:, :, :1]), running[:, :, :-1]], 2)
        query = (qc * q.shape[3] ** -0.5).to(operand)
        query = (query.float() * before.exp()).to(operand)
        grad = grad * running[:, :, -1, :, None].exp() + query.float().mT @ dc
    return grad.to(q.dtype)


def bad(q, w, do):
    return _kernel(q, w, do, fixed=False)


def ok(q, w, do):
    return _kernel(q, w, do, fixed=True)


def example():
    torch.manual_seed(0)
    q, w, do = (torch.randn(2, 2, 128, 64) for _ in range(3))
    return q.bfloat16(), logsigmoid(w).bfloat16(), do.bfloat16()


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 5e-3, atol=1e-3)


def trigger():
    assert _right(ok, example())
    q, w, do = (torch.randn(1, 2, 1024, 100) for _ in range(3))
    args = q.bfloat16(), logsigmoid(w + 8).bfloat16(), do.bfloat16()
    assert _right(ok, args)
    assert not _right(bad, args)
