"""ml-explore/mlx#3887: in the quantized expert matmul for sorted rows, the last, partial tile of the reduction bounds
its load of activations by the tile's width rather than by what remains of K. When K is no multiple of 64 it multiplies
the start of the next row by weights left over in threadgroup memory.

Chosen: 4-bit affine codes, one to a byte, in groups of 32; the leftover weights are those of the tile before, or ones
at first; zeros follow the last row of activations.
"""

import torch
import torch.nn.functional as F

from tests.reported.comparing import output_error

GROUP, TILE = 32, 64


def reference(x, codes, scales, biases, experts):
    w = codes * scales.repeat_interleave(GROUP, -1) + biases.repeat_interleave(GROUP, -1)
    return (w[experts] @ x[..., None])[..., 0]


def _kernel(x, codes, scales, biases, experts, fixed):
    assert x.ndim == 2 and codes.ndim == 3 and x.shape[1] == codes.shape[2] and experts.shape == x.shape[:1]
    (m, k), n = x.shape, codes.shape[1]
    assert k > 0 and k % GROUP == 0 and scales.shape == biases.shape == (*codes.shape[:2], k // GROUP)
    assert codes.dtype == torch.uint8 and (codes < 16).all()
    assert ((experts >= 0) & (experts < len(codes))).all() and (experts.diff() >= 0).all(), "sorted expert indices"
    w = (codes.unflatten(-1, (-1, GROUP)) * scales.float()[..., None] + biases.float()[..., None]).flatten(-2)
    memory, out, shared = F.pad(x.float().flatten(), (0, TILE)), torch.zeros(m, n), torch.ones(n, TILE)
    for expert in experts.unique().tolist():
        rows = (experts == expert).nonzero()
        for start in range(0, k, TILE):
            left = min(TILE, k - start)
            shared[:, :left] = w[expert, :, start : start + left]
            width = left if fixed else TILE
            out[rows[:, 0]] += memory[rows * k + start + torch.arange(width)] @ shared[:, :width].T
    return out.to(x.dtype)


def bad(x, codes, scales, biases, experts):
    return _kernel(x, codes, scales, biases, experts, fixed=False)


def ok(x, codes, scales, biases, experts):
    return _kernel(x, codes, scales, biases, experts, fixed=True)


def _inputs(k):
    scales = (0.01 + 0.01 * torch.rand(4, 64, k // GROUP)).bfloat16()
    codes = torch.randint(16, (4, 64, k), dtype=torch.uint8)
    return torch.randn(32, k).bfloat16(), codes, scales, -8 * scales, torch.randint(4, (32,)).sort().values


def example():
    torch.manual_seed(0)
    return _inputs(128)


def trigger():
    assert output_error(reference, ok, example()) < 1e-2
    args = _inputs(96)
    assert output_error(reference, ok, args) < 1e-2
    assert output_error(reference, bad, args) > 0.1
