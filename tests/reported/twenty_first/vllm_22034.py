"""vllm-project/vllm#22034: the Mamba2 chunk scan threw the initial states away when there was only one of them. A
single long prompt, prefilled in several steps, began each step from an empty state.

Chosen: packed sequences, one group of B and C, the step size already folded into x and into the log decay, chunks of
16 that start with each sequence; only the output is returned. Rests on the report's text alone.
"""

import torch

from tests.reported.comparing import relative_error


def reference(x, log_decay, b, c, cu_seqlens, initial_states):
    out = torch.zeros_like(x)
    for i, (start, end) in enumerate(zip(cu_seqlens[:-1].tolist(), cu_seqlens[1:].tolist())):
        state = initial_states[i].float()
        for t in range(start, end):
            state = state * log_decay[t].float().exp()[:, None, None] + x[t].float()[..., None] * b[t].float()
            out[t] = state @ c[t].float()
    return out


def _kernel(x, log_decay, b, c, cu_seqlens, initial_states, fixed):
    bounds = cu_seqlens.tolist()
    assert (
        len(initial_states) == len(bounds) - 1 and bounds == sorted(bounds) and (bounds[0], bounds[-1]) == (0, len(x))
    )
    if not fixed and len(initial_states) == 1:
        initial_states = None
    out = torch.empty_like(x)
    for i, (start, end) in enumerate(zip(bounds, bounds[1:])):
        state = torch.zeros(*x.shape[1:], b.shape[1]) if initial_states is None else initial_states[i].float()
        for first in range(start, end, 16):
            rows = slice(first, min(first + 16, end))
            xs, bs, cs, a = x[rows].float(), b[rows].float(), c[rows].float(), log_decay[rows].float().T
            between = a[:, :, None].expand(-1, -1, len(xs)).tril(-1).cumsum(1).exp().tril()
            carried = a.cumsum(1).exp()
            inner = torch.einsum("hts,shp->thp", between * (cs @ bs.T), xs)
            out[rows] = inner + torch.einsum("hpn,tn->thp", state, cs) * carried.T[..., None]
            state = state * carried[:, -1, None, None] + torch.einsum("hs,shp,sn->hpn", between[:, -1], xs, bs)
    return out


def bad(x, log_decay, b, c, cu_seqlens, initial_states):
    return _kernel(x, log_decay, b, c, cu_seqlens, initial_states, False)


def ok(x, log_decay, b, c, cu_seqlens, initial_states):
    return _kernel(x, log_decay, b, c, cu_seqlens, initial_states, True)


def _inputs(bounds):
    torch.manual_seed(0)
    n = bounds[-1]
    return (
        torch.randn(n, 4, 8),
        -torch.rand(n, 4) / 4,
        torch.randn(n, 16),
        torch.randn(n, 16),
        torch.tensor(bounds, dtype=torch.int32),
        torch.randn(len(bounds) - 1, 4, 8, 16),
    )


def example():
    return _inputs([0, 32, 64])


def trigger():
    single = _inputs([0, 50])
    for args in (example(), single):
        assert relative_error(ok(*args), reference(*args)) < 1e-5
    assert relative_error(bad(*single), reference(*single)) > 0.05
