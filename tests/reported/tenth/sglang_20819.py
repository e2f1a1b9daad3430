"""sgl-project/sglang#20819: the block-scaled fp8 matmul moves its scale pointers, after each tile of K, by the tile's
depth divided by the group's, rounded down. A tuned configuration whose tile is shallower than the group never moves
them, and the first group's scales serve for all of K.

Chosen: groups of 128 by 128; the tile's depth is an argument, by default that of the untuned configuration; bf16 out.
"""

from functools import partial

import torch

from tests.reported.comparing import output_error

GROUP = 128
kwargs = {"tile_k": 128}


def reference(a, b, a_scale, b_scale, tile_k=128):
    n, k = b.shape
    a = a.to(a_scale.dtype) * a_scale.repeat_interleave(GROUP, 1)[:, :k]
    b = b.to(b_scale.dtype) * b_scale.repeat_interleave(GROUP, 0).repeat_interleave(GROUP, 1)[:n, :k]
    return (a @ b.T).bfloat16()


def _kernel(a, b, a_scale, b_scale, tile_k, fixed):
    assert a.ndim == b.ndim == 2 and a.shape[1] == b.shape[1] and a.dtype == b.dtype == torch.float8_e4m3fn
    n, k = b.shape
    assert a_scale.shape == (len(a), -(-k // GROUP)) and b_scale.shape == (-(-n // GROUP), -(-k // GROUP))
    assert tile_k > 0 and GROUP % tile_k == 0
    a, b, b_scale = a.float(), b.float(), b_scale.float()[torch.arange(n) // GROUP]
    out, group = torch.zeros(len(a), n), 0
    for start in range(0, k, tile_k):
        end = start + tile_k
        out += a[:, start:end] @ b[:, start:end].T * (a_scale[:, group, None].float() * b_scale[:, group])
        group += int(end % GROUP == 0) if fixed else tile_k // GROUP
    return out.bfloat16()


def bad(a, b, a_scale, b_scale, tile_k=128):
    return _kernel(a, b, a_scale, b_scale, tile_k, fixed=False)


def ok(a, b, a_scale, b_scale, tile_k=128):
    return _kernel(a, b, a_scale, b_scale, tile_k, fixed=True)


def example():
    torch.manual_seed(0)
    a, b = ((448 * (2 * torch.rand(rows, 256) - 1)).to(torch.float8_e4m3fn) for rows in (16, 128))
    return a, b, 0.01 * torch.rand(16, 2), 0.01 * torch.rand(1, 2)


def trigger():
    assert output_error(reference, ok, example()) < 1e-2
    assert output_error(reference, partial(ok, tile_k=64), example()) < 1e-2
    assert output_error(reference, partial(bad, tile_k=64), example()) > 0.1
