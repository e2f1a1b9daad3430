"""ml-explore/mlx#3444: the plain CUDA quantized matmul decides whether K has a partial tile by dividing it by the
quantization group, though its tiles are 64 deep. With untransposed weights in groups of 32, a K such as 544 takes the
path without bounds, whose last tile runs on into the next row of activations and the next expert's weights.

Chosen: mxfp4, with one code to a byte; one expert for each row; zeros follow the end of either operand.
"""

import torch
import torch.nn.functional as F

from tests.reported.comparing import output_error

GROUP, TILE = 32, 64
MAGNITUDES = 0, 0.5, 1, 1.5, 2, 3, 4, 6


def _weights(codes, exponents, dtype):
    table = torch.tensor(MAGNITUDES, dtype=dtype)
    return torch.cat([table, -table])[codes.long()] * (exponents.to(dtype) - 127).exp2().repeat_interleave(GROUP, -1)


def reference(x, codes, exponents, experts):
    return (x[:, None] @ _weights(codes, exponents, x.dtype)[experts])[:, 0]


def _kernel(x, codes, exponents, experts, fixed):
    assert x.ndim == 2 and codes.ndim == 3 and x.shape[1] == codes.shape[1] > 0 and experts.shape == x.shape[:1]
    count, k, n = codes.shape
    assert n % GROUP == 0 and exponents.shape == (count, k, n // GROUP)
    assert codes.dtype == exponents.dtype == torch.uint8 and (codes < 16).all() and (exponents < 253).all()
    assert ((experts >= 0) & (experts < count)).all()
    bounded = k % (TILE if fixed else GROUP) != 0
    depth = k if bounded else k + -k % TILE
    activations = F.pad(x.float().flatten(), (0, TILE))
    weights = F.pad(_weights(codes, exponents, torch.float32).flatten(0, 1), (0, 0, 0, TILE))
    out = x.new_zeros(len(x), n)
    for expert in experts.unique().tolist():
        rows = (experts == expert).nonzero()
        product = activations[rows * k + torch.arange(depth)] @ weights[expert * k : expert * k + depth]
        out[rows[:, 0]] = product.to(x.dtype)
    return out


def bad(x, codes, exponents, experts):
    return _kernel(x, codes, exponents, experts, fixed=False)


def ok(x, codes, exponents, experts):
    return _kernel(x, codes, exponents, experts, fixed=True)


def _inputs(k):
    codes = torch.randint(16, (4, k, 64), dtype=torch.uint8)
    exponents = torch.randint(120, 124, (4, k, 64 // GROUP), dtype=torch.uint8)
    return torch.randn(16, k).bfloat16(), codes, exponents, torch.randint(4, (16,))


def example():
    torch.manual_seed(0)
    return _inputs(128)


def trigger():
    assert output_error(reference, ok, example()) < 1e-2
    args = _inputs(544)
    assert output_error(reference, ok, args) < 1e-2
    assert output_error(reference, bad, args) > 0.05
