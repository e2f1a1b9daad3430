"""vllm-project/vllm#23279: when a packed sequence starts in the middle of a Mamba-2 chunk, state passing decays its
initial state by the whole chunk's cumulative dA, which includes the tokens of the sequence before it.

Chosen: one group, chunks of 64, the stages in one loop, outputs without final states, and the running sum of dA
in fp64 so that its differences stay exact.
"""

import itertools

import torch

CHUNK = 64


def reference(x, dt, A, B, C, cu_seqlens, initial_states):
    y = torch.zeros_like(x)
    for state, (start, end) in zip(initial_states, itertools.pairwise(cu_seqlens.tolist())):
        for t in range(start, end):
            state = state * (dt[t] * A).exp()[:, None, None] + (dt[t, :, None] * x[t])[..., None] * B[t]
            y[t] = state @ C[t]
    return y


def _scan(x, dt, A, B, C, cu_seqlens, initial_states, fixed):
    tokens, heads, size = x.shape
    edges = cu_seqlens.tolist()
    assert x.dtype in (torch.float16, torch.bfloat16, torch.float32)
    assert dt.shape == (tokens, heads) and A.shape == (heads,) and B.shape == C.shape == (tokens, B.shape[1])
    assert initial_states.shape == (len(edges) - 1, heads, size, B.shape[1])
    assert edges[0] == 0 and edges[-1] == tokens and edges == sorted(edges)
    y = x.new_empty(x.shape)
    u, B, C, dA = x.float() * dt.float()[..., None], B.float(), C.float(), (dt.float() * A.float()).double()
    for state, (start, end) in zip(initial_states.float(), itertools.pairwise(edges)):
        lo = start
        while lo < end:
            base = lo - lo % CHUNK
            hi = min(base + CHUNK, end)
            in_chunk = dA[base:hi].cumsum(0)[lo - base :]
            own = in_chunk - dA[base:lo].sum(0)
            decay = (own.T[:, :, None] - own.T[:, None]).float().exp().tril()
            inner = torch.einsum("hts,shp->thp", decay * (C[lo:hi] @ B[lo:hi].T), u[lo:hi])
            y[lo:hi] = inner + torch.einsum("hpn,tn->thp", state, C[lo:hi]) * own.float().exp()[..., None]
            fresh = torch.einsum("shp,sn->hpn", u[lo:hi] * decay[:, -1].T[..., None], B[lo:hi])
            state = state * (own if fixed else in_chunk)[-1].float().exp()[:, None, None] + fresh
            lo = hi
    return y


def bad(x, dt, A, B, C, cu_seqlens, initial_states):
    return _scan(x, dt, A, B, C, cu_seqlens, initial_states, False)


def ok(x, dt, A, B, C, cu_seqlens, initial_states):
    return _scan(x, dt, A, B, C, cu_seqlens, initial_states, True)


def example():
    dt, A = torch.nn.functional.softplus(torch.randn(128, 4) - 4), -torch.rand(4).exp()
    B, C, cu_seqlens = torch.randn(128, 16), torch.randn(128, 16), torch.tensor([0, 64, 128], dtype=torch.int32)
    return torch.randn(128, 4, 16), dt, A, B, C, cu_seqlens, torch.randn(2, 4, 16, 16)


def trigger():
    def right(kernel, args):
        want = reference(*(a.double() if a.is_floating_point() else a for a in args))
        return torch.allclose(kernel(*args).double(), want, rtol=1e-4, atol=1e-4)

    torch.manual_seed(0)
    args = example()
    assert right(ok, args)
    args[5][1] = 40
    assert right(ok, args) and not right(bad, args)
