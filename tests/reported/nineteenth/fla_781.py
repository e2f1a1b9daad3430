"""fla-org/flash-linear-attention#781: the context-parallel kernel that carries the state's gradient back through a
rank's chunks addressed the per-channel gates without the offsets of the head and of the sequence, so every head decayed
by head zero's gates. The fix adds both offsets.

Chosen: only that stage, as a function of its own, for one sequence that starts at token zero; no scalar gate; the
running sum of the log gates within a chunk, a separate kernel upstream, is done here.
"""

import torch

from tests.reported.comparing import relative_error

CHUNK = 64


def reference(q, k, w, gk, do, dv):
    dh = torch.zeros(q.shape[1], q.shape[2], do.shape[2])
    chunks = list(zip(*(t.float().split(CHUNK) for t in (q, k, w, gk, do, dv))))
    for qc, kc, wc, gc, doc, dvc in reversed(chunks):
        full_dv = dvc + torch.einsum("thk,hkv->thv", kc, dh)
        dh = dh * gc.sum(0).exp()[..., None] + torch.einsum("thk,thv->hkv", qc, doc) * q.shape[2] ** -0.5
        dh = dh - torch.einsum("thk,thv->hkv", wc, full_dv)
    return dh


def _kernel(q, k, w, gk, do, dv, fixed):
    assert q.shape == k.shape == w.shape == gk.shape and do.shape == dv.shape and q.shape[2] <= 256
    length, heads, width = q.shape
    gates = torch.cat([part.cumsum(0) for part in gk.float().split(CHUNK)]).flatten()
    head_offset = torch.arange(heads)[:, None] * (width if fixed else 0)
    dh = torch.zeros(heads, width, do.shape[2])
    for start in reversed(range(0, length, CHUNK)):
        qc, kc, wc, doc, dvc = (t[start : start + CHUNK].float().transpose(0, 1) for t in (q, k, w, do, dv))
        last = min(start + CHUNK, length) - 1
        gate = gates[last * heads * width + head_offset + torch.arange(width)]
        full_dv = kc @ dh.to(k.dtype).float() + dvc
        dh = dh * gate.exp()[..., None] + qc.mT @ doc * width**-0.5 - wc.mT @ full_dv.to(w.dtype).float()
    return dh


def bad(q, k, w, gk, do, dv):
    return _kernel(q, k, w, gk, do, dv, False)


def ok(q, k, w, gk, do, dv):
    return _kernel(q, k, w, gk, do, dv, True)


def example():
    torch.manual_seed(0)
    q, k, w = (torch.nn.functional.normalize(torch.randn(128, 2, 64), dim=-1) for _ in range(3))
    gk = torch.nn.functional.logsigmoid(torch.randn(128, 2, 64))
    do, dv = torch.randn(128, 2, 64), torch.randn(128, 2, 64)
    return q.bfloat16(), (k / 4).bfloat16(), (w / 4).bfloat16(), gk, do.bfloat16(), dv.bfloat16()


def trigger():
    assert relative_error(ok(*example()), reference(*example())) < 1e-2
    args = example()
    args[3][:, 0], args[3][:, 1:] = 0.0, -0.2
    assert relative_error(ok(*args), reference(*args)) < 1e-2
    assert relative_error(bad(*args), reference(*args)) > 0.3
