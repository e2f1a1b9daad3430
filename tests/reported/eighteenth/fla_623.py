"""fla-org/flash-linear-attention#623: the recurrent gated delta rule followed another recurrence once a gate over the
value channels was given. That branch corrected the key by what the state holds for the value, where the delta rule
corrects the value by what the state holds for the key.

Chosen: forward only, from a zero state; the gate over key channels is left out; the example uses the per-head gate
alone, the op's ordinary use. Not from the text alone: the fixing commit was read too.
"""

import torch

from tests.reported.comparing import relative_error

BLOCK_V = 32


def reference(q, k, v, beta, g, gv=None):
    batch, steps, heads, dim = q.shape
    state, outs = torch.zeros(batch, heads, dim, v.shape[-1]), []
    for t in range(steps):
        state = state * g[:, t].float().exp()[..., None, None]
        if gv is not None:
            state = state * gv[:, t].float().exp()[..., None, :]
        key = k[:, t].float()
        delta = beta[:, t, :, None].float() * (v[:, t].float() - torch.einsum("bhk,bhkv->bhv", key, state))
        state = state + torch.einsum("bhk,bhv->bhkv", key, delta)
        outs.append(torch.einsum("bhk,bhkv->bhv", q[:, t].float() * dim**-0.5, state))
    return torch.stack(outs, 1).to(v.dtype), state


def _recurrent(q, k, v, beta, g, gv, fixed):
    batch, steps, heads, dim = q.shape
    assert steps >= 1 and k.shape == q.shape and v.shape[:3] == beta.shape == g.shape == q.shape[:3]
    assert gv is None or gv.shape == v.shape
    out, final = torch.empty(v.shape, dtype=v.dtype), torch.empty(batch, heads, dim, v.shape[3])
    for start in range(0, v.shape[3], BLOCK_V):
        cols = slice(start, start + BLOCK_V)
        h = torch.zeros_like(final[..., cols])
        for t in range(steps):
            key, value, rate = k[:, t].float(), v[:, t, :, cols].float(), beta[:, t, :, None].float()
            h = h * g[:, t, :, None, None].float().exp()
            if gv is not None:
                h = h * gv[:, t, :, None, cols].float().exp()
            if gv is not None and not fixed:
                key = rate * (key - (h * value[..., None, :]).sum(-1))
            else:
                value = rate * (value - (h * key[..., None]).sum(-2))
            h = h + key[..., None] * value[..., None, :]
            out[:, t, :, cols] = (h * (q[:, t, :, :, None].float() * dim**-0.5)).sum(-2).to(v.dtype)
        final[..., cols] = h
    return out, final


def bad(q, k, v, beta, g, gv=None):
    return _recurrent(q, k, v, beta, g, gv, False)


def ok(q, k, v, beta, g, gv=None):
    return _recurrent(q, k, v, beta, g, gv, True)


def example():
    torch.manual_seed(0)
    q, k = (torch.nn.functional.normalize(torch.randn(2, 32, 2, 64), dim=-1).half() for _ in range(2))
    v, beta = torch.randn(2, 32, 2, 64).half(), torch.randn(2, 32, 2).sigmoid().half()
    return q, k, v, beta, torch.nn.functional.logsigmoid(torch.randn(2, 32, 2))


def trigger():
    args = example()
    assert relative_error(ok(*args), reference(*args)) < 2e-3
    args += (torch.nn.functional.logsigmoid(torch.randn(2, 32, 2, 64)),)
    assert relative_error(ok(*args), reference(*args)) < 2e-3
    assert relative_error(bad(*args), reference(*args)) > 0.1
