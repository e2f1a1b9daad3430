"""vllm-project/vllm#21783: where two packed sequences share a chunk, Mamba2's chunk scan subtracts the cumulative decay
at the sequence's start. It added the row block's offset to that index, so every row block but the first subtracted a
later value, and the incoming state decayed too little. It needs a chunk longer than a row block.

Chosen: row blocks of 64, one of the autotuner's sizes; one group; no D, z or dt bias; only the output is returned; the
passing of states between chunks is sound in both twins. The example has the 64 tokens that the report ascribes to the
tests of the time. I saw the faulty load.
"""

import torch

from tests.reported.comparing import relative_error

BLOCK_M = 64


def reference(x, dt, a, b, c, cu_seqlens, initial_states, chunk_size):
    """x is [tokens, heads, dim], dt [tokens, heads], a [heads], b and c [tokens, state]."""
    out, bounds = [], cu_seqlens.tolist()
    for state, start, end in zip(initial_states.float(), bounds[:-1], bounds[1:], strict=True):
        for t in range(start, end):
            step = dt[t].float()[:, None, None]
            state = state * (step * a.float()[:, None, None]).exp() + step * x[t].float()[..., None] * b[t].float()
            out.append(state @ c[t].float())
    return torch.stack(out).to(x.dtype)


def _kernel(x, dt, a, b, c, cu_seqlens, initial_states, chunk_size, fixed):
    tokens, heads, dim = x.shape
    bounds = cu_seqlens.tolist()
    assert chunk_size > 0 and chunk_size & (chunk_size - 1) == 0
    assert bounds[0] == 0 and bounds[-1] == tokens and (cu_seqlens.diff() > 0).all()
    assert dt.shape == (tokens, heads) and a.shape == (heads,) and b.shape == c.shape and len(b) == tokens
    assert initial_states.shape == (len(bounds) - 1, heads, dim, b.shape[1])
    out = torch.empty(x.shape, dtype=x.dtype)
    x, b, c = (x.float() * dt.float()[..., None]).transpose(0, 1), b.float(), c.float()
    decay = torch.nn.functional.pad((dt.float() * a.float()).T, (0, -tokens % chunk_size))
    cumulative = decay.reshape(heads, -1, chunk_size).cumsum(-1)
    cuts = sorted({*bounds, *range(0, tokens, chunk_size)})
    for lo, hi in zip(cuts[:-1], cuts[1:], strict=True):
        if lo in bounds:
            state = initial_states[bounds.index(lo)].float()
        chunk, offset = divmod(lo, chunk_size)
        n = hi - lo
        shifted = torch.nn.functional.pad(cumulative[:, chunk], (1, 0))
        own, at = shifted[:, offset + 1 : offset + 1 + n], torch.full((n,), offset)
        if not fixed and (offset > 0 or (hi < tokens and hi % chunk_size)):
            at = at + torch.arange(n) // BLOCK_M * BLOCK_M
        future = torch.ones(n, n, dtype=torch.bool).triu(1)
        within = (own[:, :, None] - own[:, None]).masked_fill(future, -torch.inf).exp()
        carried = c[lo:hi] @ state.mT * (own - shifted[:, at]).exp()[..., None]
        out[lo:hi] = (carried + (within * (c[lo:hi] @ b[lo:hi].T)) @ x[:, lo:hi]).transpose(0, 1)
        state = state * (own[:, -1] - shifted[:, offset]).exp()[:, None, None]
        state = state + (x[:, lo:hi] * within[:, -1, :, None]).mT @ b[lo:hi]
    return out


def bad(x, dt, a, b, c, cu_seqlens, initial_states, chunk_size):
    return _kernel(x, dt, a, b, c, cu_seqlens, initial_states, chunk_size, False)


def ok(x, dt, a, b, c, cu_seqlens, initial_states, chunk_size):
    return _kernel(x, dt, a, b, c, cu_seqlens, initial_states, chunk_size, True)


def _inputs(bounds, chunk_size):
    torch.manual_seed(0)
    tokens = bounds[-1]
    x, b, c = torch.randn(tokens, 4, 16).bfloat16(), *(torch.randn(tokens, 16).bfloat16() for _ in range(2))
    dt = torch.nn.functional.softplus(torch.randn(tokens, 4) - 4).bfloat16()
    states = torch.randn(len(bounds) - 1, 4, 16, 16).bfloat16()
    return x, dt, -torch.rand(4).exp(), b, c, torch.tensor(bounds).int(), states, chunk_size


def example():
    return _inputs([0, 40, 64], 16)


def trigger():
    long_chunks = _inputs([0, 20, 160], 128)
    for args in (example(), long_chunks):
        assert relative_error(ok(*args), reference(*args)) < 0.01
    assert relative_error(bad(*long_chunks), reference(*long_chunks)) > 0.1
