"""ml-explore/mlx#3912: the nvfp4 quantised matmul on Metal was wrong when the quantised dimension was a multiple of 16
but not of 32. The matrix kernel walks that dimension in unbounded tiles of 32, so its last tile took in 16 activations,
16 weights and a scale from the following rows. The vector kernel used for decoding was right.

Chosen: rests on the report's text alone, and keeps only its defect for transposed weights. Weights are packed in bytes
instead of 32-bit words, the matrix kernel takes over from 12 rows, and memory after a buffer reads as zero.
"""

import torch

from tests.reported.comparing import is_near

GROUP, TILE, MATRIX_ROWS = 16, 32, 12


def _unpack(packed):
    """Decode two e2m1 values from each byte, low nibble first."""
    levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float32)
    codes = torch.stack([packed & 15, packed >> 4], -1).flatten(-2).long()
    return torch.cat([levels, -levels])[codes]


def _dequantize(w, scales):
    return _unpack(w) * scales.view(torch.float8_e4m3fn).float().repeat_interleave(GROUP, -1)


def reference(x, w, scales):
    return (x.float() @ _dequantize(w, scales).T).to(x.dtype)


def _load(t, start, width):
    """Read width elements from column start of every row of t, with no regard for where a row ends."""
    memory = torch.cat([t.reshape(-1), t.new_zeros(width)])
    return memory[torch.arange(t.shape[0])[:, None] * t.shape[1] + start + torch.arange(width)]


def _matmul(x, w, scales, fixed):
    if x.dim() != 2 or w.dim() != 2 or w.dtype != torch.uint8 or scales.dtype != torch.uint8:
        raise ValueError("expected a matrix, packed weights and scale bytes")
    k = x.shape[1]
    if not x.is_floating_point() or k % GROUP or w.shape[1] * 2 != k or scales.shape != (len(w), k // GROUP):
        raise ValueError("the weights and scales do not match the input")
    if len(x) < MATRIX_ROWS:
        return (x.float() @ _dequantize(w, scales).T).to(x.dtype)
    acc = torch.zeros(len(x), len(w))
    for start in range(0, k, TILE):
        width = min(TILE, k - start) if fixed else TILE
        tile = _dequantize(_load(w, start // 2, width // 2), _load(scales, start // GROUP, width // GROUP))
        acc += _load(x, start, width).float() @ tile.T
    return acc.to(x.dtype)


def bad(x, w, scales):
    return _matmul(x, w, scales, False)


def ok(x, w, scales):
    return _matmul(x, w, scales, True)


def _inputs(m, n, k):
    w = torch.randint(256, (n, k // 2), dtype=torch.uint8)
    scales = (torch.rand(n, k // GROUP) / 4 + 0.25).to(torch.float8_e4m3fn).view(torch.uint8)
    return torch.randn(m, k, dtype=torch.float16), w, scales


def example():
    torch.manual_seed(0)
    return _inputs(32, 64, 128)


def trigger():
    args, ragged = example(), _inputs(50, 128, 1040)
    for case in (args, ragged):
        assert is_near(ok(*case), reference(*case), 2e-3)
    assert not is_near(bad(*ragged), reference(*ragged), 2e-2)
