"""ml-explore/mlx#882: the multi-block sort stops merging once the merge width exceeds the number of blocks, so the
last merge is skipped unless that number is a power of two.

Chosen: blocks of 4096 values, the last axis only, and a plain sort standing in for each merge of two sorted runs.
"""

import torch

from tests.reported.comparing import outputs_agree

BLOCK = 4096


def reference(x):
    return x.sort(-1).values


def _sort_runs(x, width):
    return torch.cat([run.sort(-1).values for run in x.split(width, -1)], -1)


def _kernel(x, fixed):
    blocks = -(-x.shape[-1] // BLOCK)
    out = _sort_runs(x, BLOCK)
    merged = 2
    while (merged // 2 < blocks) if fixed else (merged <= blocks):
        out = _sort_runs(out, merged * BLOCK)
        merged *= 2
    return out


def bad(x):
    return _kernel(x, fixed=False)


def ok(x):
    return _kernel(x, fixed=True)


def example():
    torch.manual_seed(0)
    return (torch.randn(4, 1024),)


def trigger():
    assert outputs_agree(reference, ok, example(), 0)
    x = torch.randn(32769)
    assert outputs_agree(reference, bad, (x[:32768],), 0)
    assert not outputs_agree(reference, bad, (x,), 0)
    assert outputs_agree(reference, ok, (x,), 0)
