"""ggml-org/llama.cpp#19426: the Vulkan shader for ACC, which adds b into a window of a, splits an element's index into
three coordinates only. Of a b with four dimensions, just the first slab is added.

Chosen: axes in PyTorch's order, a window with the strides of a, and its offset counted in elements.
"""

import torch

from tests.reported.comparing import outputs_agree


def reference(a, b, offset):
    out = a.flatten().clone()
    _, n2, n1, n0 = a.shape
    out.as_strided(b.shape, (n2 * n1 * n0, n1 * n0, n0, 1), offset).add_(b)
    return out.view(a.shape)


def _kernel(a, b, offset, fixed):
    assert a.ndim == b.ndim == 4 and a.dtype == b.dtype == torch.float32 and b.numel() > 0
    assert a.is_contiguous() and b.is_contiguous() and all(m <= n for m, n in zip(b.shape, a.shape, strict=True))
    steps = [a.shape[axis + 1 :].numel() for axis in range(4)]
    assert 0 <= offset < a.numel() - sum((n - 1) * step for n, step in zip(b.shape, steps, strict=True))
    rest = torch.arange(a.numel()) - offset
    inside, source = rest >= 0, torch.zeros_like(rest)
    for axis in range(0 if fixed else 1, 4):
        coordinate, rest = rest // steps[axis], rest % steps[axis]
        inside &= coordinate < b.shape[axis]
        source = source * b.shape[axis] + coordinate
    return torch.where(inside, a.flatten() + b.flatten()[source * inside], a.flatten()).view(a.shape)


def bad(a, b, offset):
    return _kernel(a, b, offset, fixed=False)


def ok(a, b, offset):
    return _kernel(a, b, offset, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.randn(1, 1, 17, 256), torch.randn(1, 1, 16, 256), 256


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-6)


def trigger():
    assert _right(ok, example())
    args = torch.randn(3, 2, 17, 256), torch.randn(3, 2, 16, 256), 256
    assert _right(ok, args)
    assert not _right(bad, args)
