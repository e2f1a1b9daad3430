"""ml-explore/mlx#4250: the split-K path of the untransposed quantised matmul rounds its number of column tiles down.
When the output width is no multiple of 64, the last columns are never computed.

Chosen: 4-bit weights, two to a byte; the path serves fewer than four rows with K of at least 1024; columns that are
not written are zero.
"""

import torch

from tests.reported.comparing import outputs_agree

TILE = 64


def _weights(packed, scales, biases, group_size):
    codes = torch.stack([packed & 15, packed >> 4], -1).flatten(1)
    return codes * scales.repeat_interleave(group_size, 1) + biases.repeat_interleave(group_size, 1)


def reference(x, packed, scales, biases, group_size=64):
    return x @ _weights(packed, scales, biases, group_size)


def _kernel(x, packed, scales, biases, group_size, fixed):
    assert x.ndim == packed.ndim == 2 and packed.dtype == torch.uint8 and group_size in (32, 64, 128)
    (rows, depth), width = x.shape, packed.shape[1] * 2
    assert len(packed) == depth and width % group_size == 0
    assert scales.shape == biases.shape == (depth, width // group_size)
    w = _weights(packed, scales.float(), biases.float(), group_size)
    if rows >= 4 or depth < 1024:
        return (x.float() @ w).to(x.dtype)
    covered = ((width + TILE - 1) // TILE if fixed else width // TILE) * TILE
    splits, out = 32 if depth > 8192 else 8, torch.zeros(rows, width)
    for xs, ws in zip(x.float().chunk(splits, 1), w.chunk(splits), strict=True):
        out[:, :covered] += xs @ ws[:, :covered]
    return out.to(x.dtype)


def _inputs(depth, width, group_size):
    packed = torch.randint(256, (depth, width // 2), dtype=torch.uint8)
    scales = 0.01 + 0.01 * torch.rand(depth, width // group_size)
    return torch.randn(1, depth), packed, scales, -7.5 * scales


def bad(x, packed, scales, biases, group_size=64):
    return _kernel(x, packed, scales, biases, group_size, fixed=False)


def ok(x, packed, scales, biases, group_size=64):
    return _kernel(x, packed, scales, biases, group_size, fixed=True)


def example():
    torch.manual_seed(0)
    return _inputs(1024, 128, 64)


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-4)


def trigger():
    assert _right(ok, example())
    args = *_inputs(1024, 96, 32), 32
    assert _right(ok, args)
    assert not _right(bad, args)
