"""flashinfer-ai/flashinfer#3156: the Blackwell prefill kernel of the gated delta rule read a chunk's cumulative gate
product at a coordinate that was meant to be the last and was not, which cost accuracy. The fix reads the last.

Chosen: the report says neither which coordinate was read nor where the value went. Here it is the last but one, and it
decays the state carried through the chunk. Chunks of 64, one sequence, bf16 with an fp32 state, and gates drawn
uniformly in the example. Rests on the report's text alone.
"""

import torch

from tests.reported.comparing import relative_error

CHUNK = 64


def reference(q, k, v, gate, beta):
    """q, k and v are [tokens, heads, dim], gate and beta [tokens, heads]. Returns the output and the last state."""
    state, out = torch.zeros(k.shape[1], k.shape[2], v.shape[2]), []
    for qt, kt, vt, gt, bt in zip(q.float(), k.float(), v.float(), gate.float(), beta.float(), strict=True):
        state = state * gt[:, None, None]
        delta = (vt - torch.einsum("hk,hkv->hv", kt, state)) * bt[:, None]
        state = state + kt[..., None] * delta[:, None]
        out.append(torch.einsum("hk,hkv->hv", qt, state) * q.shape[2] ** -0.5)
    return torch.stack(out).to(q.dtype), state


def _kernel(q, k, v, gate, beta, fixed):
    tokens, heads, dim = q.shape
    assert k.shape == q.shape and v.shape[:2] == gate.shape == beta.shape == (tokens, heads) and tokens > 0
    assert ((gate > 0) & (gate <= 1)).all()
    dtype, out = q.dtype, []
    q, k, v, log_gate, beta = (
        torch.nn.functional.pad(t.float().transpose(0, 1), (0, 0, 0, -tokens % CHUNK)).split(CHUNK, 1)
        for t in (q, k, v, gate.float().log()[..., None], beta[..., None])
    )
    state, future = torch.zeros(heads, dim, v[0].shape[2]), torch.ones(CHUNK, CHUNK, dtype=torch.bool).triu(1)
    for qc, kc, vc, gc, bc in zip(q, k, v, log_gate, beta, strict=True):
        product = gc.cumsum(1).exp()
        within = gc.expand(-1, -1, CHUNK).tril(-1).cumsum(1).masked_fill(future, -torch.inf).exp()
        coupling = (bc * (kc @ kc.mT) * within).tril(-1)
        target = bc * (vc - product * (kc @ state))
        delta = torch.linalg.solve_triangular(coupling, target, upper=False, unitriangular=True)
        out.append((product * (qc @ state) + (qc @ kc.mT * within) @ delta) * dim**-0.5)
        state = state * product[:, -1 if fixed else -2, None] + (kc * within[:, -1, :, None]).mT @ delta
    return torch.cat(out, 1)[:, :tokens].transpose(0, 1).contiguous().to(dtype), state


def bad(q, k, v, gate, beta):
    return _kernel(q, k, v, gate, beta, False)


def ok(q, k, v, gate, beta):
    return _kernel(q, k, v, gate, beta, True)


def example():
    torch.manual_seed(0)
    q, k, v = (torch.randn(128, 2, 32) for _ in range(3))
    k = torch.nn.functional.normalize(k, dim=-1)
    return q.bfloat16(), k.bfloat16(), v.bfloat16(), torch.rand(128, 2), torch.rand(128, 2)


def trigger():
    slow = example()
    slow[3].fill_(0.999)[-1] = 0.5
    for args in (example(), slow):
        assert relative_error(ok(*args), reference(*args)) < 0.01
    assert relative_error(bad(*slow), reference(*slow)) > 0.05
