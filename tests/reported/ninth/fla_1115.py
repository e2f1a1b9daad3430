"""fla-org/flash-linear-attention#1115: the kernel that prepares KDA's context-parallel backward never moves its gate
pointer to the current head and sequence. Every head decays its state gradient with the first head's gates, so the
gradient that a rank hands to the one before it is wrong.

Chosen: only the recurrence of the state gradient, as an op of its own, over one sequence; q, k and w come already
gated; gk holds natural-log gates, summed within chunks of 64; the result is fp32.
"""

import torch

from tests.reported.comparing import outputs_agree

CHUNK = 64


def reference(q, k, w, gk, do, dv):
    length, heads, dim = q.shape
    out = []
    for h in range(heads):
        dh = gk.new_zeros(dim, do.shape[-1])
        for start in reversed(range(0, length, CHUNK)):
            qc, kc, wc, gc, doc, dvc = (a[start : start + CHUNK, h].to(dh.dtype) for a in (q, k, w, gk, do, dv))
            dh = gc[-1].exp()[:, None] * dh + qc.T @ doc * dim**-0.5 - wc.T @ (kc @ dh + dvc)
        out.append(dh)
    return torch.stack(out)


def _kernel(q, k, w, gk, do, dv, fixed):
    assert q.ndim == 3 and q.shape == k.shape == w.shape == gk.shape and do.shape == dv.shape
    assert do.shape[:2] == q.shape[:2] and q.numel() > 0 and q.shape[-1] <= 256
    assert (gk <= 0).all(), "the gates are logarithms of decays"
    _, heads, dim = q.shape
    gate_head = torch.arange(heads) if fixed else torch.zeros(heads, dtype=torch.long)
    dh = torch.zeros(heads, dim, do.shape[-1])
    chunks = zip(*(a.float().transpose(0, 1).split(CHUNK, 1) for a in (q, k, w, gk, do, dv)), strict=True)
    for qc, kc, wc, gc, doc, dvc in reversed(list(chunks)):
        total = kc @ dh + dvc
        dh = dh * gc[gate_head, -1, :, None].exp() + qc.mT @ doc * dim**-0.5 - wc.mT @ total
    return dh


def _inputs(length, heads, dim):
    q, k = (torch.nn.functional.normalize(torch.randn(length, heads, dim), dim=-1) for _ in range(2))
    g = torch.nn.functional.logsigmoid(torch.randn(length, heads, dim)) / 16
    sums = [part.cumsum(0) for part in g.split(CHUNK)]
    gk, to_end = torch.cat(sums), torch.cat([part[-1] - part for part in sums])
    w = k * gk.exp() * torch.rand(length, heads, 1)
    return q * gk.exp(), k * to_end.exp(), w, gk, torch.randn_like(q), torch.randn_like(q)


def bad(q, k, w, gk, do, dv):
    return _kernel(q, k, w, gk, do, dv, fixed=False)


def ok(q, k, w, gk, do, dv):
    return _kernel(q, k, w, gk, do, dv, fixed=True)


def example():
    torch.manual_seed(0)
    return _inputs(128, 2, 64)


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-4)


def trigger():
    assert _right(ok, example())
    args = _inputs(200, 4, 32)
    assert _right(ok, args)
    assert not _right(bad, args)
