"""ml-explore/mlx#4226, for #4225: the Metal sort binds its input from the view's first element on. With a negative
stride on an axis that is not sorted, every row but the first lies before that point, where reads give zero. The
proposed fix copies such views first.

Chosen: PyTorch has no negative strides, so the view is given as a tensor and a `step` along its first axis, 1 by
default; two dimensions; values only. Rests on the report's text alone.
"""

import torch

from tests.reported.comparing import relative_error


def reference(x, step=1):
    view = x[::step] if step > 0 else x.flip(0)[::-step]
    return view.sort(-1).values


def _kernel(x, step, fixed):
    assert x.dim() == 2
    assert step != 0 and x.numel() > 0
    memory, pitch = x.contiguous().view(-1), x.numel() // len(x)
    start = 0 if step > 0 else (len(x) - 1) * pitch
    count = -(-len(x) // abs(step))
    offsets = torch.arange(count)[:, None] * step * pitch + torch.arange(pitch)
    if fixed and step < 0:
        memory, start, offsets = memory[start + offsets].view(-1), 0, torch.arange(count * pitch).view(count, pitch)
    rows = memory[start:][offsets.clamp(min=0)].masked_fill(offsets < 0, 0)
    return rows.sort(-1).values


def bad(x, step=1):
    return _kernel(x, step, False)


def ok(x, step=1):
    return _kernel(x, step, True)


def example():
    torch.manual_seed(0)
    return (torch.randn(8, 100),)


def trigger():
    backwards = (*example(), -1)
    for args in (example(), backwards):
        assert torch.equal(ok(*args), reference(*args))
    assert relative_error(bad(*backwards), reference(*backwards)) > 0.1
