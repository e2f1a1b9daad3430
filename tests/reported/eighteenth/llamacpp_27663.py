"""ggml-org/llama.cpp#27663: a CUDA copy into a strided view, such as one column of a cache, wrote to wrong addresses.
The tiled transposing kernel was chosen from the source's layout alone, and it writes its result packed, ignoring the
destination's strides. The fix also requires a packed destination.

Chosen: three axes in PyTorch's order, with equal shapes and types; the destination is also returned. Rests on the text
alone, that of the report and of the analysis it points to (ggml-org/ggml#1497).
"""

import torch

TILE = 32
in_place = ["dst"]


def reference(src, dst):
    return dst.copy_(src)


def _copy(src, dst, fixed):
    assert src.dim() == 3 and src.shape == dst.shape and src.dtype == dst.dtype
    assert all(step > 0 or size <= 1 for size, step in zip(dst.shape, dst.stride()))
    _, rows, cols = src.shape
    transposed = src.stride(1) == 1 and src.stride(0) == rows * cols and (cols == 1 or src.stride(2) == rows)
    if not transposed or (fixed and not dst.is_contiguous()):
        return dst.copy_(src)
    source = src.as_strided((len(src), cols, rows), (rows * cols, rows, 1))
    packed = dst.as_strided(src.shape, (rows * cols, cols, 1))
    for r in range(0, rows, TILE):
        for c in range(0, cols, TILE):
            packed[:, r : r + TILE, c : c + TILE] = source[:, c : c + TILE, r : r + TILE].mT
    return dst


def bad(src, dst):
    return _copy(src, dst, False)


def ok(src, dst):
    return _copy(src, dst, True)


def example():
    torch.manual_seed(0)
    return torch.randn(2, 64, 48).mT, torch.zeros(2, 48, 64)


def _cache_after(fn):
    cache = torch.zeros(1, 4, 8)
    fn(torch.arange(1.0, 5.0).view(1, 4, 1), cache[:, :, 2:3])
    return cache


def trigger():
    assert torch.equal(ok(*example()), reference(*example()))
    assert torch.equal(_cache_after(ok), _cache_after(reference))
    assert not torch.equal(_cache_after(bad), _cache_after(reference))
