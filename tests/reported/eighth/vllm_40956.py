"""vllm-project/vllm#40956: chunked KDA stores the state at the start of each chunk as (V, K), but its output kernel
still loads it as (K, V).

Chosen: from the report's text alone; sequences of equal length; q and k are normalised in the kernel; forward only; the
last chunk is simply shorter.
"""

import torch
import torch.nn.functional as F

CHUNK = 64


def reference(q, k, v, g, beta, initial_state):
    q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q.to(g.dtype), k.to(g.dtype)))
    state, rows = initial_state, []
    for t in range(q.shape[1]):
        state = state * g[:, t, :, None].exp()
        error = v[:, t] - (state * k[:, t, :, None]).sum(-1)
        state = state + (beta[:, t, :, None] * error)[..., None] * k[:, t, :, None]
        rows.append((state * q[:, t, :, None]).sum(-1) * q.shape[-1] ** -0.5)
    return torch.stack(rows, 1).to(v.dtype), state


def _kernel(q, k, v, g, beta, initial_state, fixed):
    batch, length, heads, dk = q.shape
    assert q.shape == k.shape == g.shape and v.shape[:3] == beta.shape == q.shape[:3] and length > 0
    assert initial_state.shape == (batch, heads, v.shape[3], dk)
    assert (g <= 0).all() and ((beta >= 0) & (beta <= 1)).all()
    dtype = v.dtype
    q, k, v, g, beta = (x.float().transpose(1, 2) for x in (q, k, v, g, beta[..., None]))
    q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    state, out = initial_state.float(), []
    for qc, kc, vc, gc, bc in zip(*(x.split(CHUNK, 2) for x in (q * dk**-0.5, k, v, g, beta))):
        total = gc.cumsum(2)
        faded = (total[:, :, :, None] - total[:, :, None]).clamp(max=0).exp() * kc[:, :, None]
        overlap = (bc * (kc[:, :, :, None] * faded).sum(-1)).tril(-1)
        error = bc * (vc - (kc * total.exp()) @ state.mT)
        writes = torch.linalg.solve_triangular(overlap, error, upper=False, unitriangular=True)
        loaded = state.mT if fixed else state.reshape(batch, heads, dk, -1)
        out.append((qc * total.exp()) @ loaded + (qc[:, :, :, None] * faded).sum(-1).tril() @ writes)
        state = state * total[:, :, -1:].exp() + writes.mT @ faded[:, :, -1]
    return torch.cat(out, 2).transpose(1, 2).to(dtype), state


def bad(q, k, v, g, beta, initial_state):
    return _kernel(q, k, v, g, beta, initial_state, fixed=False)


def ok(q, k, v, g, beta, initial_state):
    return _kernel(q, k, v, g, beta, initial_state, fixed=True)


def example():
    torch.manual_seed(0)
    q, k, v = (torch.randn(1, 128, 2, 32).half() for _ in range(3))
    g, beta = F.logsigmoid(torch.randn(1, 128, 2, 32)), torch.randn(1, 128, 2).sigmoid().half()
    return q, k, v, g, beta, torch.randn(1, 2, 32, 32)


def _right(kernel, args):
    want = reference(*(a.double() if a.is_floating_point() else a for a in args))
    return all(torch.allclose(a.double(), b, rtol=2e-3, atol=2e-3) for a, b in zip(kernel(*args), want))


def trigger():
    assert _right(ok, example())
    assert not _right(bad, example())
