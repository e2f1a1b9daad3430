"""ml-explore/mlx#583: a broadcasting binary op merges adjacent axes and binds its arguments for the merged rank, but
chooses the kernel by the rank before merging. With more than five axes that merge to five or fewer, the general kernel
runs without the rank that it needs, and reads the wrong elements.

Chosen: addition; operands are made contiguous; the unbound rank reads as zero, so that no stride is applied.
"""

import torch

from tests.reported.comparing import outputs_agree

SPECIALISED = 5


def reference(a, b):
    return a + b


def _merge(shape, *strides):
    axes = []
    for size, *steps in zip(shape, *strides, strict=True):
        if axes and all(outer == size * inner for outer, inner in zip(axes[-1][1:], steps, strict=True)):
            axes[-1] = (axes[-1][0] * size, *steps)
        elif size > 1:
            axes.append((size, *steps))
    return axes


def _kernel(a, b, fixed):
    assert a.dtype == b.dtype
    a, b = a.contiguous(), b.contiguous()
    shape = torch.broadcast_shapes(a.shape, b.shape)
    if a.shape == b.shape or 1 in (a.numel(), b.numel()) or 0 in shape:
        return a + b
    axes = _merge(shape, a.expand(shape).stride(), b.expand(shape).stride())
    general = len(axes if fixed else shape) > SPECIALISED
    bound_rank = len(axes) if len(axes) > SPECIALISED else 0
    thread = torch.arange(shape.numel())
    at_a, at_b = torch.zeros_like(thread), torch.zeros_like(thread)
    for size, step_a, step_b in reversed(axes[:bound_rank] if general else axes):
        at_a, at_b, thread = at_a + thread % size * step_a, at_b + thread % size * step_b, thread // size
    return (a.view(-1)[at_a] + b.view(-1)[at_b]).view(shape)


def bad(a, b):
    return _kernel(a, b, fixed=False)


def ok(a, b):
    return _kernel(a, b, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.randn(4, 8, 16), torch.randn(8, 1)


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-6)


def trigger():
    assert _right(ok, example())
    args = torch.randn(1, 1, 2, 1, 1, 6), torch.randn(1, 6, 1)
    assert _right(ok, args)
    assert not _right(bad, args)
