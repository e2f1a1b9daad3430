"""ml-explore/mlx#3856: when the row count is no multiple of 64, the quantized expert matmul for sorted rows narrows the
number of rows that remain to 16 bits before it clamps that to the tile's height. A tile 32768 rows or more from the end
gets a negative height and stores nothing.

Chosen: 8-bit affine codes in groups of 64; tiles of 32 rows; rows that are not stored read as zero.
"""

import torch

from tests.reported.comparing import output_error

GROUP, BLOCK, TILE = 64, 64, 32


def reference(x, codes, scales, biases, experts):
    w = codes * scales.repeat_interleave(GROUP, -1) + biases.repeat_interleave(GROUP, -1)
    return (x @ w.mT)[experts, torch.arange(len(x))]


def _kernel(x, codes, scales, biases, experts, fixed):
    assert x.ndim == 2 and codes.ndim == 3 and x.shape[1] == codes.shape[2] and experts.shape == x.shape[:1]
    m, k = x.shape
    assert k > 0 and k % GROUP == 0 and scales.shape == biases.shape == (*codes.shape[:2], k // GROUP)
    assert codes.dtype == torch.uint8
    assert ((experts >= 0) & (experts < len(codes))).all() and (experts.diff() >= 0).all(), "sorted expert indices"
    w = (codes.unflatten(-1, (-1, GROUP)) * scales.float()[..., None] + biases.float()[..., None]).flatten(-2)
    row = torch.arange(m)
    remaining = m - row // TILE * TILE
    height = TILE if m % BLOCK == 0 else (remaining if fixed else remaining.short()).clamp(max=TILE)
    out = x.new_zeros(m, codes.shape[1])
    for expert in experts.unique().tolist():
        stored = (experts == expert) & (row % TILE < height)
        out[stored] = (x[stored].float() @ w[expert].T).to(x.dtype)
    return out


def bad(x, codes, scales, biases, experts):
    return _kernel(x, codes, scales, biases, experts, fixed=False)


def ok(x, codes, scales, biases, experts):
    return _kernel(x, codes, scales, biases, experts, fixed=True)


def _inputs(m, n, k):
    scales = (0.001 + 0.001 * torch.rand(4, n, k // GROUP)).bfloat16()
    codes = torch.randint(256, (4, n, k), dtype=torch.uint8)
    return torch.randn(m, k).bfloat16(), codes, scales, -128 * scales, torch.randint(4, (m,)).sort().values


def example():
    torch.manual_seed(0)
    return _inputs(64, 64, 128)


def trigger():
    assert output_error(reference, ok, example()) < 1e-2
    args = _inputs(32808, 8, 64)
    assert output_error(reference, ok, args) < 1e-2
    assert output_error(reference, bad, args) > 0.1
