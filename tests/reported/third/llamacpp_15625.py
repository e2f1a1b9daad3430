"""ggml-org/llama.cpp#15625: the Mamba-2 scan deals the groups of B and C out to the heads in rotation, where each
group should serve a run of neighbouring heads. Most models have one group, for which the two agree.

Chosen: the states are passed directly, not through a table of sequence ids.
"""

import torch
import torch.nn.functional as F

from tests.reported.comparing import outputs_agree


def reference(state, x, dt, a, b, c):
    b, c = (t.repeat_interleave(x.shape[2] // t.shape[2], 2) for t in (b, c))
    dt = F.softplus(dt)
    ys = []
    for t in range(x.shape[1]):
        update = torch.einsum("bh,bhp,bhn->bhpn", dt[:, t], x[:, t], b[:, t])
        state = state * (dt[:, t] * a).exp()[..., None, None] + update
        ys.append(torch.einsum("bhpn,bhn->bhp", state, c[:, t]))
    return torch.stack(ys, 1), state


def _kernel(state, x, dt, a, b, c, fixed):
    heads, groups = x.shape[2], b.shape[2]
    assert heads % groups == 0
    head = torch.arange(heads)
    group = head // (heads // groups) if fixed else head % groups
    s = state.float()
    y = torch.empty(x.shape, dtype=x.dtype)
    for t in range(x.shape[1]):
        step = F.softplus(dt[:, t].float())
        decay = (step * a.float()).exp()
        s = s * decay[..., None, None] + (x[:, t].float() * step[..., None])[..., None] * b[:, t, group, None].float()
        y[:, t] = (s * c[:, t, group, None].float()).sum(-1)
    return y, s.to(state.dtype)


def bad(state, x, dt, a, b, c):
    return _kernel(state, x, dt, a, b, c, fixed=False)


def ok(state, x, dt, a, b, c):
    return _kernel(state, x, dt, a, b, c, fixed=True)


def _inputs(heads, groups):
    torch.manual_seed(0)
    state, x, dt = torch.randn(2, heads, 16, 32), torch.randn(2, 16, heads, 16), torch.randn(2, 16, heads)
    return state, x, dt, -torch.randn(heads).exp(), torch.randn(2, 16, groups, 32), torch.randn(2, 16, groups, 32)


def example():
    return _inputs(8, 1)


def trigger():
    assert outputs_agree(reference, ok, example(), 1e-4)
    args = _inputs(16, 8)
    assert not outputs_agree(reference, bad, args, 1e-4)
    assert outputs_agree(reference, ok, args, 1e-4)
