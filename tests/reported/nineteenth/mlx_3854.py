"""ml-explore/mlx#3854: the split-K quantised matmul cut K into whole quantisation groups, but its kernel steps through
a part in tiles of 32 with no bound. With NVFP4's groups of 16 a part could end inside a tile, and the rest of that tile
was counted as well. The fix aligns the parts to the tile.

Chosen: only the matrix path, whatever the number of rows; two codes to a byte; reads past a buffer see zeros; the
unsplit fallback bounds K; the parts are summed in float32.
"""

import torch

from tests.reported.comparing import relative_error

GROUP, TILE = 16, 32
E2M1 = torch.tensor([0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0])


def _unpack(packed):
    codes = torch.stack([packed & 15, packed >> 4], -1).flatten(-2).long()
    return torch.cat([E2M1, -E2M1])[codes]


def reference(x, codes, scales):
    return (x.float() @ (_unpack(codes) * scales.float().repeat_interleave(GROUP, 1)).T).to(x.dtype)


def _kernel(x, codes, scales, fixed):
    (m, k), n = x.shape, len(codes)
    assert k % GROUP == 0 and codes.shape == (n, k // 2) and scales.shape == (n, k // GROUP)
    w = _unpack(codes) * scales.float().repeat_interleave(GROUP, 1)
    align = max(GROUP, TILE) if fixed else GROUP
    split = min(max(1, 512 // (-(-m // 32) * -(-n // 32))), k // align)
    while split > 1 and k % (split * align):
        split -= 1
    if split <= 1:
        return (x.float() @ w.T).to(x.dtype)
    part = k // split
    read = -(-part // TILE) * TILE
    left, right = (
        torch.cat([t.flatten(), t.new_zeros(TILE)]).as_strided((split, len(t), read), (part, k, 1))
        for t in (x.float(), w)
    )
    return (left @ right.mT).sum(0).to(x.dtype)


def bad(x, codes, scales):
    return _kernel(x, codes, scales, False)


def ok(x, codes, scales):
    return _kernel(x, codes, scales, True)


def _inputs(m, n, k):
    torch.manual_seed(0)
    codes = torch.randint(256, (n, k // 2), dtype=torch.uint8)
    return torch.randn(m, k), codes, (torch.rand(n, k // GROUP) / 4 + 0.25).to(torch.float8_e4m3fn)


def example():
    return _inputs(32, 128, 256)


def trigger():
    assert relative_error(ok(*example()), reference(*example())) < 1e-5
    args = _inputs(32, 64, 64)
    assert relative_error(ok(*args), reference(*args)) < 1e-5
    assert relative_error(bad(*args), reference(*args)) > 0.3
