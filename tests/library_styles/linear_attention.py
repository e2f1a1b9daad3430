"""Linear attention in chunks, with a state carried between them. The layout is (batch, heads, length, dim)."""

import torch
import torch.nn.functional as F

from . import Sound, sound
from .common import BF16, full, inverse_rms, is_power_of_two, pad_to, randn, tiles, wide


def pairwise_decay(g):
    """exp(g[j + 1] + ... + g[i]) at [i, j] for j <= i, else zero. No prefix sums are subtracted, so none cancel."""
    ones = torch.ones(g.shape[-2], g.shape[-2], dtype=torch.bool, device=g.device)
    sums = torch.where(ones.tril(-1)[..., None], g.unsqueeze(-2), 0.0).cumsum(-3)
    return torch.where(ones.tril()[..., None], sums.exp(), 0.0)


def first_state(k, v, initial_state):
    if initial_state is None:
        return full(k, (*k.shape[:2], k.shape[-1], v.shape[-1]))
    return initial_state.to(wide(k[..., :0, :]).dtype)


@sound
def chunked_gla():
    def kernel(q, k, v, g, initial_state=None):
        """`g` is the log of each key channel's decay."""
        assert q.shape == k.shape == g.shape
        assert not (g > 0).any(), "log decays must not be positive"
        state, out = first_state(k, v, initial_state), v.new_empty(v.shape)
        for chunk in tiles(q.shape[2], 64):
            qc, kc, vc, gc = (wide(t[:, :, chunk]) for t in (q, k, v, g))
            qc = qc * q.shape[-1] ** -0.5
            decayed, from_start = pairwise_decay(gc) * kc.unsqueeze(2), gc.cumsum(2).exp()
            scores = (qc.unsqueeze(3) * decayed).sum(-1)
            out[:, :, chunk] = ((qc * from_start) @ state + scores @ vc).to(v.dtype)
            state = state * from_start[:, :, -1, :, None] + decayed[:, :, -1].mT @ vc
        return out, state

    def reference(q, k, v, g, initial_state=None):
        dtype = v.dtype
        q, k, v, g = (t.float() for t in (q, k, v, g))
        state = q.new_zeros(*q.shape[:2], k.shape[-1], v.shape[-1]) if initial_state is None else initial_state.float()
        outs = []
        for qt, kt, vt, gt in zip(*(t.unbind(2) for t in (q, k, v, g)), strict=True):
            state = state * gt.exp()[..., None] + kt[..., None] * vt[..., None, :]
            outs.append((qt[..., None] * state).sum(-2) * q.shape[-1] ** -0.5)
        return torch.stack(outs, 2).to(dtype), state

    q, k, v = (randn(2, 2, 128, 16, dtype=BF16, grad=True) for _ in range(3))
    g = (F.logsigmoid(randn(2, 2, 128, 16)) / 16).requires_grad_()
    return Sound(kernel, reference, (q, k, v, g, randn(2, 2, 16, 16, grad=True)))


@sound
def chunked_delta_rule():
    def kernel(q, k, v, beta, initial_state=None, chunk_size=64):
        """Keys are normalised inside. One triangular solve gives all the corrections of a chunk."""
        assert is_power_of_two(chunk_size), "chunk size must be a power of two"
        assert not ((beta < 0) | (beta > 1)).any(), "beta lies in [0, 1]"
        length, dim = q.shape[2:]
        state, keys = first_state(k, v, initial_state), wide(k)
        keys = keys * inverse_rms(keys, 1e-6 / dim) * dim**-0.5
        padded = [pad_to(t, 2, chunk_size) for t in (wide(q) * dim**-0.5, keys, wide(v), wide(beta)[..., None])]
        out = v.new_empty(padded[2].shape)
        for chunk in tiles(out.shape[2], chunk_size):
            qc, kc, vc, bc = (t[:, :, chunk] for t in padded)
            system = (bc * kc @ kc.mT).tril(-1)
            update = torch.linalg.solve_triangular(system, bc * (vc - kc @ state), upper=False, unitriangular=True)
            out[:, :, chunk] = (qc @ state + (qc @ kc.mT).tril() @ update).to(v.dtype)
            state = state + kc.mT @ update
        return out[:, :, :length].contiguous(), state

    def reference(q, k, v, beta, initial_state=None, chunk_size=64):
        k = k / (k.square().sum(-1, keepdim=True) + 1e-6).sqrt()
        state = q.new_zeros(*q.shape[:2], k.shape[-1], v.shape[-1]) if initial_state is None else initial_state
        outs = []
        for qt, kt, vt, bt in zip(*(t.unbind(2) for t in (q, k, v, beta)), strict=True):
            error = vt - (kt[..., None] * state).sum(-2)
            state = state + kt[..., None] * (bt[..., None] * error)[..., None, :]
            outs.append((qt[..., None] * state).sum(-2) * q.shape[-1] ** -0.5)
        return torch.stack(outs, 2).to(v.dtype), wide(state)

    def args(batch=2, heads=2, length=128, dim=16):
        q, k, v = (randn(batch, heads, length, dim, grad=True) for _ in range(3))
        beta = randn(batch, heads, length).sigmoid().requires_grad_()
        return q, k, v, beta, randn(batch, heads, dim, dim, grad=True)

    return Sound(kernel, reference, args)


@sound
def gated_recurrent_step():
    def kernel(q, k, v, g, state):
        """Decode one token, with one log decay for each head."""
        out = v.new_empty(v.shape)
        for cols in tiles(v.shape[-1], 64):
            tile = wide(state[..., cols]) * wide(g).exp()[..., None, None]
            tile = tile + wide(k)[..., None] * wide(v[..., None, cols])
            out[..., cols] = (wide(q)[..., None] * tile).sum(-2) * q.shape[-1] ** -0.5
            state[..., cols] = tile
        return out

    def reference(q, k, v, g, state):
        new = state * g.exp()[..., None, None] + torch.einsum("bhk,bhv->bhkv", k.float(), v.float())
        state.copy_(new)
        return (torch.einsum("bhk,bhkv->bhv", q.to(new.dtype), new) * q.shape[-1] ** -0.5).to(v.dtype)

    args = (*(randn(4, 4, 32, dtype=BF16) for _ in range(3)), F.logsigmoid(randn(4, 4)), randn(4, 4, 32, 32))
    return Sound(kernel, reference, args, options={"in_place": ["state"]})
