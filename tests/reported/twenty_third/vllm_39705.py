"""vllm-project/vllm#39705: the Triton matmul for 4-bit weights loads one row of scales for each tile along K. On RDNA
the tile is 64 deep unless there are 33 to 64 rows, so with groups of 32 its second half took the first half's scales.
The fix limits the tile to the group size.

Chosen: symmetric weights, without zero points.
"""

import torch

from tests.reported.comparing import relative_error


def _unpack(packed):
    return ((packed[..., None] >> torch.arange(0, 32, 4, dtype=torch.int32)) & 15).flatten(1) - 8


def reference(a, packed, scales, group_size):
    """a is [m, k], packed [k, n / 8] in int32 and scales [k / group_size, n]."""
    weight = _unpack(packed).to(a.dtype) * scales.repeat_interleave(group_size, 0)
    return (a.float() @ weight.float()).to(a.dtype)


def _kernel(a, packed, scales, group_size, fixed):
    (m, k), n = a.shape, packed.shape[1] * 8
    assert a.is_contiguous() and packed.is_contiguous() and scales.is_contiguous()
    assert group_size in (32, 64, 128, 256, k) and k % group_size == 0
    assert len(packed) == k and scales.shape == (k // group_size, n)
    tile = 32 if 32 < m <= 64 else 64
    if fixed:
        tile = min(tile, group_size)
    acc = torch.zeros(m, n)
    for first in range(0, k, tile):
        weight = _unpack(packed[first : first + tile]).to(a.dtype) * scales[first // group_size]
        acc += a[:, first : first + tile].float() @ weight.float()
    return acc.to(a.dtype)


def bad(a, packed, scales, group_size):
    return _kernel(a, packed, scales, group_size, False)


def ok(a, packed, scales, group_size):
    return _kernel(a, packed, scales, group_size, True)


def _inputs(group_size):
    torch.manual_seed(0)
    packed = torch.randint(-(2**31), 2**31, (256, 8)).int()
    return torch.randn(16, 256).half(), packed, (torch.rand(256 // group_size, 64) * 0.05).half(), group_size


def example():
    return _inputs(128)


def trigger():
    small_groups = _inputs(32)
    for args in (example(), small_groups):
        assert relative_error(ok(*args), reference(*args)) < 2e-3
    assert relative_error(bad(*small_groups), reference(*small_groups)) > 0.05
