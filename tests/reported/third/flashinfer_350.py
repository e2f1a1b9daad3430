"""flashinfer-ai/flashinfer#350: decode attention masks the end of its last tile before the soft cap, and the cap lifts
the masked scores to -cap, so positions that do not exist take part in the softmax.

Chosen: tiles of 64, zeros for K and V past the end, and the trigger's length and cap, which the report does not give.
"""

import torch
import torch.nn.functional as F

from tests.reported.comparing import outputs_agree

TILE = 64


def reference(q, k, v, soft_cap):
    s = torch.einsum("hd,nhd->hn", q, k) * q.shape[-1] ** -0.5
    return torch.einsum("hn,nhd->hd", (soft_cap * torch.tanh(s / soft_cap)).softmax(-1), v)


def _kernel(q, k, v, soft_cap, fixed):
    length, heads, dim = k.shape
    assert length > 0 and soft_cap > 0
    top, total, acc = torch.full((heads, 1), -torch.inf), torch.zeros(heads, 1), torch.zeros(heads, v.shape[-1])
    for start in range(0, length, TILE):
        over = max(0, start + TILE - length)
        kt, vt = (F.pad(t[start : start + TILE].float(), (0, 0, 0, 0, 0, over)) for t in (k, v))
        live = torch.arange(start, start + TILE) < length
        s = torch.einsum("hd,nhd->hn", q.float(), kt) * dim**-0.5
        if fixed:
            s = torch.where(live, soft_cap * torch.tanh(s / soft_cap), -torch.inf)
        else:
            s = soft_cap * torch.tanh(torch.where(live, s, -torch.inf) / soft_cap)
        new_top = torch.maximum(top, s.amax(-1, keepdim=True))
        p, alpha = (s - new_top).exp(), (top - new_top).exp()
        total = total * alpha + p.sum(-1, keepdim=True)
        acc = acc * alpha + torch.einsum("hn,nhd->hd", p, vt)
        top = new_top
    return (acc / total).to(q.dtype)


def bad(q, k, v, soft_cap):
    return _kernel(q, k, v, soft_cap, fixed=False)


def ok(q, k, v, soft_cap):
    return _kernel(q, k, v, soft_cap, fixed=True)


def example():
    torch.manual_seed(0)
    k, v = (torch.randn(128, 4, 64, dtype=torch.float16) for _ in range(2))
    return torch.randn(4, 64, dtype=torch.float16), k, v, 30.0


def trigger():
    assert outputs_agree(reference, ok, example(), 2e-3)
    q, k, v, _ = example()
    args = q, k[:9], v[:9], 1.0
    assert not outputs_agree(reference, bad, args, 2e-3)
    assert outputs_agree(reference, ok, args, 2e-3)
