"""ROCm/aiter#4482: the prefix sum that lays out the experts' rows for grouped MoE gives one thread to each expert, in a
single block of 512. Experts beyond that are never scanned, and their offsets keep whatever the buffers held.

Chosen: only the scan, which returns each expert's first row, the end of its live rows and the padded total; entries
that are not written are zero; the total counts the experts that were scanned.
"""

import torch

from tests.reported.comparing import outputs_agree

THREADS = 512


def reference(counts, tile=64):
    padded = (counts + tile - 1) // tile * tile
    starts = padded.cumsum(0) - padded
    return starts.int(), (starts + counts).int(), padded.sum().int()


def _kernel(counts, tile, fixed):
    assert counts.ndim == 1 and counts.dtype in (torch.int32, torch.int64) and tile > 0 and (counts >= 0).all()
    assert counts.double().sum() + len(counts) * tile < 2**31, "row offsets are 32-bit"
    starts, ends = (torch.zeros(len(counts), dtype=torch.int32) for _ in range(2))
    carry = torch.zeros((), dtype=torch.int32)
    for first in range(0, len(counts) if fixed else THREADS, THREADS):
        lanes = slice(first, first + THREADS)
        padded = (counts[lanes] + tile - 1) // tile * tile
        starts[lanes] = carry + padded.cumsum(0) - padded
        ends[lanes] = starts[lanes] + counts[lanes]
        carry = carry + padded.sum().int()
    return starts, ends, carry


def bad(counts, tile=64):
    return _kernel(counts, tile, fixed=False)


def ok(counts, tile=64):
    return _kernel(counts, tile, fixed=True)


def example():
    torch.manual_seed(0)
    return (torch.randint(200, (32,), dtype=torch.int32),)


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 0)


def trigger():
    assert _right(ok, example())
    args = (torch.randint(200, (896,), dtype=torch.int32),)
    assert _right(ok, args)
    assert not _right(bad, args)
