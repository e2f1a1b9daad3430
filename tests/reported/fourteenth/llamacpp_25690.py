"""ggml-org/llama.cpp#25690: the SYCL matrix-vector product for reordered Q5_K weights is launched with two rows a work
group, but takes the group's number for the row. Both halves of a group write the same row, and the second half of the
result is never written.

Chosen: this cause alone, of the several that the change mends. The 5-bit codes come unpacked, with a ready scale and
minimum for each run of 32.
"""

import torch

from tests.reported.comparing import outputs_agree

SUPER_BLOCK, RUN, ROWS_PER_GROUP = 256, 32, 2


def reference(codes, scales, mins, y):
    return (codes * scales.repeat_interleave(RUN, 1) - mins.repeat_interleave(RUN, 1)) @ y


def _kernel(codes, scales, mins, y, fixed):
    assert codes.ndim == 2 and codes.numel() > 0 and codes.dtype == torch.uint8 and (codes < 32).all()
    rows, cols = codes.shape
    assert cols % SUPER_BLOCK == 0 and y.shape == (cols,) and scales.shape == mins.shape == (rows, cols // RUN)
    assert scales.dtype == mins.dtype == y.dtype == torch.float32
    slot = torch.arange(-(-rows // ROWS_PER_GROUP) * ROWS_PER_GROUP)
    row = slot if fixed else slot // ROWS_PER_GROUP
    row = row[row < rows]
    runs = y.reshape(-1, RUN)
    dots = (codes[row].float().reshape(len(row), -1, RUN) * runs).sum(2)
    out = torch.empty(rows)
    out[row] = (scales[row] * dots - mins[row] * runs.sum(1)).sum(1)
    return out


def bad(codes, scales, mins, y):
    return _kernel(codes, scales, mins, y, fixed=False)


def ok(codes, scales, mins, y):
    return _kernel(codes, scales, mins, y, fixed=True)


def example():
    torch.manual_seed(0)
    scales = 0.05 + 0.02 * torch.rand(16, 8)
    return torch.randint(32, (16, 256), dtype=torch.uint8), scales, 0.9 + 0.2 * torch.rand(16, 8), torch.randn(256)


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-4)


def trigger():
    assert _right(ok, example())
    args = example()
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)  # makes torch.empty hold NaN
    try:
        assert _right(ok, args)
        assert not _right(bad, args)
    finally:
        torch.use_deterministic_algorithms(before)
