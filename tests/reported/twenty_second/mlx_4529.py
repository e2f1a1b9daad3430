"""ml-explore/mlx#4529, for #4528: the Metal kernel that reduces long, narrow columns added an unsigned thread index to
a signed offset. For a view with a negative outer stride the sum wrapped, and the kernel read far outside the array. The
fix casts the thread index to the signed type.

Chosen: PyTorch has no negative strides, so the view is given as a tensor and a `step` along its first axis, 1 by
default; a sum over the middle of three axes; the kernel serves at least 1024 rows of fewer than 32 columns, which fits
the report's shapes, and a sound one the rest; wild reads give zero. Rests on the report's text alone.
"""

import torch

from tests.reported.comparing import relative_error


def reference(x, step=1):
    view = x[::step] if step > 0 else x.flip(0)[::-step]
    return view.sum(1)


def _kernel(x, step, fixed):
    assert x.dim() == 3 and x.is_floating_point()
    assert step != 0 and x.numel() > 0
    memory, pitch = x.contiguous().view(-1), x.numel() // len(x)
    start = 0 if step > 0 else (len(x) - 1) * pitch
    count = -(-len(x) // abs(step))
    _, rows, columns = x.shape
    offsets = torch.arange(count)[:, None] * step * pitch + torch.arange(columns)
    if not fixed and rows >= 1024 and columns < 32:
        offsets = offsets % 2**32
    at = start + offsets[:, None] + torch.arange(rows)[:, None] * columns
    values = memory[at.clamp(max=len(memory) - 1)].masked_fill(at >= len(memory), 0)
    return values.float().sum(1).to(x.dtype)


def bad(x, step=1):
    return _kernel(x, step, False)


def ok(x, step=1):
    return _kernel(x, step, True)


def example():
    torch.manual_seed(0)
    return (torch.randn(2, 1024, 16),)


def trigger():
    backwards = (*example(), -1)
    for args in (example(), backwards):
        assert relative_error(ok(*args), reference(*args)) < 1e-5
    assert relative_error(bad(*backwards), reference(*backwards)) > 0.1
