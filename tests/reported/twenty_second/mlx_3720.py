"""ml-explore/mlx#3720, for #3716: fused elementwise kernels computed the offsets of a strided input in unsigned
integers. On a reversed view they wrapped, so only the first row came out right and the rest were zero. The fix uses
signed 64-bit offsets when a stride is negative.

Chosen: PyTorch has no negative strides, so the view is given as a tensor and a `step` along its first axis, 1 by
default; the fused expression is the report's doubling; of the two faults fixed, the unsigned offsets and not the test
for contiguity; wild reads give zero. Rests on the report's text alone.
"""

import torch

from tests.reported.comparing import relative_error


def reference(x, step=1):
    return 2 * (x[::step] if step > 0 else x.flip(0)[::-step])


def _kernel(x, step, fixed):
    assert x.dim() > 0
    assert step != 0 and x.numel() > 0
    memory, pitch = x.contiguous().view(-1), x.numel() // len(x)
    start = 0 if step > 0 else (len(x) - 1) * pitch
    count = -(-len(x) // abs(step))
    offsets = torch.arange(count)[:, None] * step * pitch + torch.arange(pitch)
    at = start + (offsets if fixed else offsets % 2**32)
    values = memory[at.clamp(max=len(memory) - 1)].masked_fill(at >= len(memory), 0)
    return (2 * values).view(count, *x.shape[1:])


def bad(x, step=1):
    return _kernel(x, step, False)


def ok(x, step=1):
    return _kernel(x, step, True)


def example():
    torch.manual_seed(0)
    return (torch.randn(16, 32),)


def trigger():
    backwards = (*example(), -1)
    for args in (example(), backwards):
        assert torch.equal(ok(*args), reference(*args))
    assert relative_error(bad(*backwards), reference(*backwards)) > 0.1
