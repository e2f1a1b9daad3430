"""vllm-project/vllm#52576 (fix in #52577): the Triton matmul for block-scaled fp8 reads one pair of scales for each
tile along K, and nothing kept a tuned tile from being deeper than a block. Such a tile scales all its blocks like the
first. The fix limits the tile to the block.

Chosen: the second of the report's two faults, since the first changes no result. Blocks are 128 by 128. The tuned depth
is an argument, and the example has the default, which is the block's. Rests on the report's text alone.
"""

import torch

from tests.reported.comparing import relative_error

BLOCK = 128


def reference(a, b, a_scale, b_scale, tile_k):
    """a is [m, k] with a scale for each row and block of k, and b [n, k] with one for each block of both axes."""
    n, k = b.shape
    a = a.float() * a_scale.float().repeat_interleave(BLOCK, 1)[:, :k]
    b = b.float() * b_scale.float().repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)[:n, :k]
    return (a @ b.T).bfloat16()


def _kernel(a, b, a_scale, b_scale, tile_k, fixed):
    (m, k), n = a.shape, len(b)
    assert b.shape == (n, k) and a.is_contiguous() and tile_k >= 16 and tile_k & (tile_k - 1) == 0
    assert a_scale.shape == (m, -(-k // BLOCK)) and b_scale.shape == (-(-n // BLOCK), -(-k // BLOCK))
    if fixed:
        tile_k = min(tile_k, BLOCK)
    acc, column_block = torch.zeros(m, n), torch.arange(n) // BLOCK
    for first in range(0, k, tile_k):
        product = a[:, first : first + tile_k].float() @ b[:, first : first + tile_k].float().T
        acc += product * a_scale[:, first // BLOCK, None] * b_scale[column_block, first // BLOCK]
    return acc.bfloat16()


def bad(a, b, a_scale, b_scale, tile_k):
    return _kernel(a, b, a_scale, b_scale, tile_k, False)


def ok(a, b, a_scale, b_scale, tile_k):
    return _kernel(a, b, a_scale, b_scale, tile_k, True)


def example():
    torch.manual_seed(0)
    a, b = (((torch.rand(rows, 512) - 0.5) * 896).to(torch.float8_e4m3fn) for rows in (16, 256))
    return a, b, torch.rand(16, 4) * 0.01, torch.rand(2, 4) * 0.01, BLOCK


def trigger():
    tuned = (*example()[:4], 256)
    for args in (example(), tuned):
        assert relative_error(ok(*args), reference(*args)) < 0.01
    assert relative_error(bad(*tuned), reference(*tuned)) > 0.05
