"""fla-org/flash-linear-attention#103: chunked kernels on packed sequences gave NaN, infinities and illegal accesses.
The maintainer traced it to repeated offsets, that is, to sequences of length zero.

Chosen: the report gives neither the operator nor the mechanism. Here it is linear attention with a scalar gate, in
chunks of 64. The table of chunks numbers the sequences by counting first chunks, so those after an empty one get the
wrong number, and some gate sums and outputs are never written. The project only forbade empty sequences; the twin
handles them. Gradients come from autograd. Rests on the report's text alone.
"""

import torch

from tests.reported.comparing import relative_error, with_gradients

CHUNK = 64


def reference(q, k, v, log_gate, offsets):
    """q, k and v are [tokens, heads, dim] and log_gate is [tokens, heads]."""
    out, bounds = [], offsets.tolist()
    for start, end in zip(bounds[:-1], bounds[1:], strict=True):
        state = torch.zeros(k.shape[1], k.shape[2], v.shape[2])
        for t in range(start, end):
            state = state * log_gate[t].float().exp()[:, None, None] + k[t].float()[..., None] * v[t].float()[:, None]
            out.append(torch.einsum("hk,hkv->hv", q[t].float(), state) * q.shape[2] ** -0.5)
    return torch.stack(out).to(q.dtype)


def _kernel(q, k, v, log_gate, offsets, fixed):
    tokens, heads, dim = q.shape
    bounds, dtype = offsets.tolist(), q.dtype
    assert k.shape == q.shape and v.shape[:2] == log_gate.shape == (tokens, heads)
    assert bounds[0] == 0 and bounds[-1] == tokens > 0 and (offsets.diff() >= 0).all()
    q, k, v, log_gate = (t.float().transpose(0, 1) for t in (q, k, v, log_gate))
    counts = (offsets.diff().long() + CHUNK - 1) // CHUNK
    chunk = torch.cat([torch.arange(n) for n in counts.tolist()])
    sequence = torch.arange(len(counts)).repeat_interleave(counts) if fixed else (chunk == 0).cumsum(0) - 1
    table = [(bounds[s] + c * CHUNK, bounds[s + 1]) for s, c in zip(sequence.tolist(), chunk.tolist(), strict=True)]
    table = [(lo, min(lo + CHUNK, end)) for lo, end in table]
    sums = torch.empty(heads, tokens)
    for lo, hi in table:
        sums[:, lo:hi] = log_gate[:, lo:hi].cumsum(1)
    states = []
    for start, end in zip(bounds[:-1], bounds[1:], strict=True):
        state = torch.zeros(heads, dim, v.shape[2])
        for lo in range(start, end, CHUNK):
            states.append(state)
            rows = slice(lo, min(lo + CHUNK, end))
            g = sums[:, rows, None]
            state = state * g[:, -1:].exp() + (k[:, rows] * (g[:, -1:] - g).exp()).mT @ v[:, rows]
    out = torch.empty(tokens, heads, v.shape[2], dtype=dtype)
    for (lo, hi), state in zip(table, states, strict=True):
        if lo < hi:
            g, future = sums[:, lo:hi, None], torch.ones(hi - lo, hi - lo, dtype=torch.bool).triu(1)
            scores = q[:, lo:hi] @ k[:, lo:hi].mT * (g - g.mT).masked_fill(future, -torch.inf).exp()
            out[lo:hi] = ((q[:, lo:hi] @ state * g.exp() + scores @ v[:, lo:hi]) * dim**-0.5).transpose(0, 1)
    return out


def bad(q, k, v, log_gate, offsets):
    return _kernel(q, k, v, log_gate, offsets, False)


def ok(q, k, v, log_gate, offsets):
    return _kernel(q, k, v, log_gate, offsets, True)


def example():
    torch.manual_seed(0)
    q, k, v = (torch.randn(128, 2, 32).bfloat16().requires_grad_() for _ in range(3))
    log_gate = torch.nn.functional.logsigmoid(torch.randn(128, 2)).requires_grad_()
    return q, k, v, log_gate, torch.tensor([0, 15, 100, 128]).int()


def trigger():
    gapped = (*example()[:4], torch.tensor([0, 15, 15, 100, 128]).int())
    assert relative_error(bad(*gapped), reference(*gapped)) > 0.1
    for args in (example(), gapped):
        assert relative_error(with_gradients(ok, args), with_gradients(reference, args)) < 0.02
