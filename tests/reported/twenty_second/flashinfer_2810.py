"""flashinfer-ai/flashinfer#2810: batches padded for CUDA graphs give their spare rows the state slot -1. The bf16
decode kernel of the gated delta rule used the index as it came, and so read and wrote the memory before the state pool.
The fix sends negative indices to slot 0, which is reserved.

Chosen: padded rows read slot 0 and store nothing; the gate and beta come ready made; an access before the pool's
allocation raises, and one inside it goes through. Rests on the report's text alone.
"""

import torch

from tests.reported.comparing import raises_a, relative_error

in_place = ["pool"]


def reference(q, k, v, gate, beta, pool, slots):
    """One token a row. The pool is [slots, heads, key dim, value dim]. Returns the output and the updated pool."""
    state = pool[slots.long().clamp(min=0)].float() * gate.float()[..., None, None]
    delta = (v.float() - torch.einsum("bhk,bhkv->bhv", k.float(), state)) * beta.float()[..., None]
    state = state + k.float()[..., None] * delta[:, :, None]
    pool = pool.clone()
    pool[slots[slots >= 0].long()] = state[slots >= 0].to(pool.dtype)
    return (torch.einsum("bhk,bhkv->bhv", q.float(), state) * q.shape[2] ** -0.5).to(q.dtype), pool


def _kernel(q, k, v, gate, beta, pool, slots, fixed):
    batch, heads, dim = q.shape
    assert k.shape == q.shape and v.shape[:2] == gate.shape == beta.shape == (batch, heads)
    assert pool.shape[1:] == (heads, dim, v.shape[2]) and pool.is_contiguous() and slots.shape == (batch,)
    live = slots[slots >= 0]
    assert (live < len(pool)).all() and len(live.unique()) == len(live)
    out, null = torch.empty(v.shape, dtype=q.dtype), pool[0].clone()
    for row, slot in enumerate(slots.tolist()):
        if fixed and slot < 0:
            memory = null.clone()
        else:
            memory = pool.as_strided(pool.shape[1:], pool.stride()[1:], pool.storage_offset() + slot * pool.stride(0))
        key = k[row].float()[..., None]
        state = memory.float() * gate[row].float()[:, None, None]
        state = state + key * ((v[row].float() - (key * state).sum(1)) * beta[row].float()[:, None])[:, None]
        out[row] = (q[row].float()[..., None] * state).sum(1) * dim**-0.5
        memory.copy_(state)
    return out, pool


def bad(q, k, v, gate, beta, pool, slots):
    return _kernel(q, k, v, gate, beta, pool, slots, False)


def ok(q, k, v, gate, beta, pool, slots):
    return _kernel(q, k, v, gate, beta, pool, slots, True)


def example():
    torch.manual_seed(0)
    q, k, v = (torch.randn(4, 2, 32) for _ in range(3))
    k = torch.nn.functional.normalize(k, dim=-1)
    pool, slots = torch.randn(8, 2, 32, 32).bfloat16(), (torch.randperm(7)[:4] + 1).int()
    return q.bfloat16(), k.bfloat16(), v.bfloat16(), torch.rand(4, 2), torch.rand(4, 2), pool, slots


def trigger():
    padded = example()
    padded[6][3] = -1
    for args in (example(), padded):
        want = reference(*args)
        assert relative_error(ok(*args), want) < 0.01
    assert raises_a(RuntimeError, bad, *padded)
    arena = torch.cat([torch.ones_like(padded[5][:1]), padded[5]])
    bad(*padded[:5], arena[1:], padded[6])
    assert (arena[0] != 1).any()
