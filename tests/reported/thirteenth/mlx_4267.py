"""ml-explore/mlx#4267: the Metal reduction for rows longer than 64 adds an unsigned thread offset to a row's signed
32-bit offset. The sum is unsigned, so a row that lies before the view's start, under a negative stride, is looked for
billions of elements away.

Chosen: the sum; PyTorch has no negative strides, so the view is given as a matrix and a step over its rows; memory
outside the buffer reads as zero.
"""

import torch

from tests.reported.comparing import outputs_agree

READS = 4


def reference(x, step=1):
    return (x.flip(0) if step < 0 else x)[:: abs(step)].sum(1)


def _kernel(x, step, fixed):
    assert (
        x.ndim == 2
        and 0 < x.numel() < 2**31
        and step != 0
        and x.dtype in (torch.float16, torch.bfloat16, torch.float32)
    )
    rows, width = x.shape
    start = (rows - 1) * width if step < 0 else 0
    column = torch.arange(width)
    offset = torch.arange(-(-rows // abs(step)))[:, None] * step * width + column // READS * READS
    if width > 64 and not fixed:
        offset = offset % 2**32
    address = start + offset + column % READS
    values = torch.where(address < x.numel(), x.flatten()[address.clamp_max(x.numel() - 1)], 0)
    return values.float().sum(1).to(x.dtype)


def bad(x, step=1):
    return _kernel(x, step, fixed=False)


def ok(x, step=1):
    return _kernel(x, step, fixed=True)


def example():
    torch.manual_seed(0)
    return (torch.randn(8, 128),)


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-4)


def trigger():
    assert _right(ok, example())
    args = torch.randn(2, 65), -1
    assert _right(ok, args)
    assert not _right(bad, args)
