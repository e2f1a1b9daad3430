"""ml-explore/mlx#4202: in the untransposed quantised matmul for the neural accelerators, the loader for groups of 32
advances its scales and biases by the tile's stride times the groups in a tile row. Every tile of K after the first is
dequantised with other rows' scales.

Chosen: 4-bit affine weights, two to a byte, and tiles of 64; reads past the scales give zero; the fix is the corrected
step, without the change of dispatch.
"""

import torch
from torch.nn.functional import pad

from tests.reported.comparing import outputs_agree

TILE = 64


def _weights(packed, scales, biases, group_size):
    codes = torch.stack([packed & 15, packed >> 4], -1).flatten(1)
    return codes * scales.repeat_interleave(group_size, 1) + biases.repeat_interleave(group_size, 1)


def reference(x, packed, scales, biases, group_size=64):
    wide = torch.promote_types(x.dtype, torch.float32)
    return (x.to(wide) @ _weights(packed, scales.to(wide), biases.to(wide), group_size)).to(x.dtype)


def _kernel(x, packed, scales, biases, group_size, fixed):
    assert x.ndim == packed.ndim == 2 and packed.dtype == torch.uint8 and group_size in (32, 64, 128)
    assert x.dtype == scales.dtype == biases.dtype and x.dtype in (torch.float16, torch.bfloat16, torch.float32)
    depth, width = len(packed), packed.shape[1] * 2
    assert x.shape[1] == depth and depth % TILE == 0 and width % max(TILE, group_size) == 0
    assert scales.shape == biases.shape == (depth, width // group_size)
    advance = TILE if fixed else TILE * max(TILE // group_size, 1)
    tables = [pad(a.float(), (0, 0, 0, depth)) for a in (scales, biases)]
    acc = torch.zeros(len(x), width)
    for i in range(depth // TILE):
        s, b = (a[i * advance : i * advance + TILE] for a in tables)
        rows = slice(i * TILE, (i + 1) * TILE)
        acc += x[:, rows].float() @ _weights(packed[rows], s, b, group_size)
    return acc.to(x.dtype)


def _inputs(group_size):
    scales = (0.01 + 0.01 * torch.rand(256, 128 // group_size)).half()
    return torch.randn(33, 256).half(), torch.randint(256, (256, 64), dtype=torch.uint8), scales, -7.5 * scales


def bad(x, packed, scales, biases, group_size=64):
    return _kernel(x, packed, scales, biases, group_size, fixed=False)


def ok(x, packed, scales, biases, group_size=64):
    return _kernel(x, packed, scales, biases, group_size, fixed=True)


def example():
    torch.manual_seed(0)
    return _inputs(64)


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 2e-3)


def trigger():
    assert _right(ok, example())
    args = *_inputs(32), 32
    assert _right(ok, args)
    assert not _right(bad, args)
