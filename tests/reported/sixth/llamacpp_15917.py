"""ggml-org/llama.cpp#15917: for an odd dim the timestep embedding zeroes column dim, but not column dim - 1, the
first one after the sines, which keeps whatever the buffer held.

Chosen: an odd dim is rounded up to an even width, as ggml did then; the buffer comes from torch.empty.
"""

import math

import torch
import torch.nn.functional as F


def reference(timesteps, dim, max_period=10000):
    half = dim // 2
    index = torch.arange(half, dtype=timesteps.dtype, device=timesteps.device)
    angle = timesteps[:, None] * torch.exp(-math.log(max_period) * index / half)
    return F.pad(torch.cat([angle.cos(), angle.sin()], 1), (0, 2 * (dim % 2)))


def _kernel(timesteps, dim, max_period, fixed):
    assert timesteps.dim() == 1 and timesteps.dtype in (torch.float32, torch.float64) and dim >= 2 and max_period > 0
    half = dim // 2
    out = timesteps.new_empty(len(timesteps), dim + dim % 2)
    index = torch.arange(half, dtype=timesteps.dtype, device=timesteps.device)
    angle = torch.outer(timesteps, torch.exp(-math.log(max_period) * index / half))
    out[:, :half] = angle.cos()
    out[:, half : 2 * half] = angle.sin()
    if dim % 2:
        out[:, dim] = 0
        if fixed:
            out[:, 2 * half] = 0
    return out


def bad(timesteps, dim, max_period=10000):
    return _kernel(timesteps, dim, max_period, False)


def ok(timesteps, dim, max_period=10000):
    return _kernel(timesteps, dim, max_period, True)


def example():
    return torch.randn(8), 320


def _on_dirty_memory(fn, *args):
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)  # torch.empty then fills with NaN
    try:
        return fn(*args)
    finally:
        torch.use_deterministic_algorithms(before)


def trigger():
    torch.manual_seed(0)
    timesteps, usual = example()
    for fn, dim, right in ((ok, usual, True), (ok, 15, True), (bad, 15, False)):
        got = _on_dirty_memory(fn, timesteps, dim)
        assert torch.allclose(got.double(), reference(timesteps.double(), dim), atol=1e-5) == right
