"""linkedin/Liger-Kernel#1147: in the Ascend softmax for rows wider than one block, each program starts at its own row
and steps by the rows per program, where it should step by the number of programs. Once that step exceeds the number of
programs, some rows are never written.

Chosen: 40 cores; an unwritten row holds zeros; autograd supplies the backward.
"""

import torch

from tests.reported.comparing import gradients_agree

BLOCK, CORES = 8192, 40


def reference(x):
    return x.softmax(-1)


def _kernel(x, fixed):
    assert x.ndim > 0 and x.numel() > 0 and x.is_floating_point()
    rows = x.reshape(-1, x.shape[-1])
    out = rows.float().softmax(-1)
    if x.shape[-1] > BLOCK:
        programs = min(CORES, len(rows))
        step = programs if fixed else -(-len(rows) // programs)
        unwritten = torch.ones(len(rows), 1, dtype=torch.bool)
        for program in range(programs):
            unwritten[program::step] = False
        if unwritten.any():
            out = out.masked_fill(unwritten, 0)
    return out.to(x.dtype).view(x.shape)


def bad(x):
    return _kernel(x, fixed=False)


def ok(x):
    return _kernel(x, fixed=True)


def example():
    torch.manual_seed(0)
    return (torch.randn(16, 512, requires_grad=True),)


def trigger():
    assert gradients_agree(reference, ok, example(), 1e-5)
    row = torch.randn(BLOCK + 1)
    x, want = row.expand(CORES**2 + 1, -1), reference(row.double())
    got = ok(x)
    assert all(torch.allclose(bound.double(), want, rtol=1e-4) for bound in (got.amin(0), got.amax(0)))
    assert not torch.allclose(bad(x).amin(0).double(), want, rtol=1e-4)
