"""fla-org/flash-linear-attention#1077: the gated delta rule's state kernel puts sequences times heads on the second
axis of its grid, where CUDA allows 65535 blocks. A batch with more such pairs fails at the launch.

Chosen: the forward state kernel alone, on dense batches with heads first; g is already summed within each chunk; the
state starts at zero and is returned in fp32; the failed launch is a RuntimeError.
"""

import torch

from tests.reported.comparing import outputs_agree

CHUNK, BLOCK_V, GRID_LIMITS = 64, 64, (2**31 - 1, 65535)


def reference(k, w, u, g):
    dtype, wide = u.dtype, torch.promote_types(u.dtype, torch.float32)
    state, out = torch.zeros(*k.shape[:2], k.shape[3], u.shape[3], dtype=wide), []
    for kc, wc, uc, gc in zip(*(a.to(wide).split(CHUNK, 2) for a in (k, w, u, g[..., None])), strict=True):
        out.append(uc - wc @ state)
        state = state * gc[:, :, -1:].exp() + (kc * (gc[:, :, -1:] - gc).exp()).mT @ out[-1]
    return torch.cat(out, 2).to(dtype), state


def _kernel(k, w, u, g, fixed):
    assert k.ndim == u.ndim == 4 and k.shape == w.shape and k.shape[:3] == u.shape[:3] == g.shape
    assert k.dtype == w.dtype == u.dtype and k.dtype in (torch.float16, torch.bfloat16, torch.float32)
    assert k.numel() > 0 and u.numel() > 0 and k.shape[3] <= 256 and (g <= 0).all()
    pairs, tiles = k.shape[0] * k.shape[1], -(-u.shape[3] // BLOCK_V)
    grid = (tiles * pairs, 1) if fixed else (tiles, pairs)
    if any(size > limit for size, limit in zip(grid, GRID_LIMITS, strict=True)):
        raise RuntimeError("CUDA: invalid argument")
    out, states = [], []
    for tile in u.split(BLOCK_V, 3):
        state, fresh = torch.zeros(*k.shape[:2], k.shape[3], tile.shape[3]), []
        for kc, wc, uc, gc in zip(*(a.float().split(CHUNK, 2) for a in (k, w, tile, g[..., None])), strict=True):
            fresh.append(uc - wc @ state)
            state = state * gc[:, :, -1:].exp() + kc.mT @ (fresh[-1] * (gc[:, :, -1:] - gc).exp())
        out.append(torch.cat(fresh, 2).to(u.dtype))
        states.append(state)
    return torch.cat(out, 3), torch.cat(states, 3)


def bad(k, w, u, g):
    return _kernel(k, w, u, g, fixed=False)


def ok(k, w, u, g):
    return _kernel(k, w, u, g, fixed=True)


def _inputs(*shape):
    k, w = ((torch.randn(shape) * shape[3] ** -0.5).bfloat16() for _ in range(2))
    g = torch.cat([a.cumsum(2) for a in (-0.1 * torch.rand(shape[:3])).split(CHUNK, 2)], 2)
    return k, w, torch.randn(shape).bfloat16(), g


def example():
    torch.manual_seed(0)
    return _inputs(2, 4, 128, 64)


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-2)


def trigger():
    assert _right(ok, example())
    args = _inputs(2048, 32, 2, 8)
    assert _right(ok, args)
    try:
        bad(*args)
    except RuntimeError:
        return
    raise AssertionError("the faulty kernel ran to its end")
