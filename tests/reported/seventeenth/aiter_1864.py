"""ROCm/aiter#1864: the Triton GEMM for MXFP4 activations and weights read scales out of bounds when K was not a
multiple of its tile. The last tile masked the packed values but not their scales, so whatever followed a row of scales
was used to dequantise the padding.

Chosen: rests on the report's text alone; the pull request was closed. The tile is 256 values deep, without split-K.
Memory after an allocation reads as 255, the e8m0 NaN, which is the one stray scale that a masked zero does not cancel.
"""

import torch

from tests.reported.comparing import is_near

GROUP, BLOCK_K = 32, 256


def _unpack(packed):
    """Decode two e2m1 values from each byte, low nibble first."""
    levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float32)
    codes = torch.stack([packed & 15, packed >> 4], -1).flatten(-2).long()
    return torch.cat([levels, -levels])[codes]


def _e8m0(byte):
    return torch.exp2(byte.float() - 127).masked_fill(byte == 255, float("nan"))


def _dequantize(packed, scales):
    return _unpack(packed) * _e8m0(scales).repeat_interleave(GROUP, -1)


def reference(x, w, x_scales, w_scales, dtype=torch.bfloat16):
    return (_dequantize(x, x_scales) @ _dequantize(w, w_scales).T).to(dtype)


def _memory(t):
    """What a raw pointer to t can reach: its allocation, from t's first element on."""
    return t.as_strided((t.untyped_storage().nbytes() // t.element_size() - t.storage_offset(),), (1,))


def _tile(packed, scales, start, fixed):
    values = packed[:, start // 2 : (start + BLOCK_K) // 2]
    values = torch.nn.functional.pad(values, (0, BLOCK_K // 2 - values.shape[1]))
    column = start // GROUP + torch.arange(BLOCK_K // GROUP)
    memory = torch.cat([_memory(scales), scales.new_full((1,), 255)])
    offset = torch.arange(len(packed))[:, None] * scales.stride(0) + column * scales.stride(1)
    loaded = memory[offset.clamp(max=len(memory) - 1)]
    if fixed:
        loaded = loaded.masked_fill(column >= packed.shape[1] * 2 // GROUP, 0)
    return _dequantize(values, loaded)


def _gemm(x, w, x_scales, w_scales, dtype, fixed):
    assert all(t.dim() == 2 and t.dtype == torch.uint8 for t in (x, w, x_scales, w_scales))
    acc = torch.zeros(len(x), len(w))
    for start in range(0, x.shape[1] * 2, BLOCK_K):
        acc += _tile(x, x_scales, start, fixed) @ _tile(w, w_scales, start, fixed).T
    return acc.to(dtype)


def bad(x, w, x_scales, w_scales, dtype=torch.bfloat16):
    return _gemm(x, w, x_scales, w_scales, dtype, False)


def ok(x, w, x_scales, w_scales, dtype=torch.bfloat16):
    assert x.dim() == w.dim() == 2 and x.shape[1] == w.shape[1] and x.shape[1] * 2 % GROUP == 0
    groups = x.shape[1] * 2 // GROUP
    assert x_scales.shape == (len(x), groups) and w_scales.shape == (len(w), groups)
    return _gemm(x, w, x_scales, w_scales, dtype, True)


def _inputs(m, n, k):
    x, w = (torch.randint(256, (rows, k // 2), dtype=torch.uint8) for rows in (m, n))
    return (x, w, *(torch.randint(124, 128, (rows, k // GROUP), dtype=torch.uint8) for rows in (m, n)))


def example():
    torch.manual_seed(0)
    return _inputs(32, 64, 512)


def trigger():
    args, ragged = example(), _inputs(32, 64, 608)
    for case in (args, ragged):
        assert is_near(ok(*case), reference(*case), 1e-2)
    assert not is_near(bad(*ragged), reference(*ragged), 1e-2)
