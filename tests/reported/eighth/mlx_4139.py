"""ml-explore/mlx#4139: the CPU scan derives its number of slabs from the stride of the scanned axis. An axis of size
one can have any stride in a row-contiguous array, and then too few slabs are scanned.

Chosen: the fault is as the fix shows it; the scan is an inclusive sum; the output starts as zeros, where upstream
leaves it uninitialised.
"""

import torch

from tests.reported.comparing import outputs_agree


def reference(x, axis=-1, reverse=False):
    return x.flip(axis).cumsum(axis, dtype=x.dtype).flip(axis) if reverse else x.cumsum(axis, dtype=x.dtype)


def _kernel(x, axis, reverse, fixed):
    assert -x.dim() <= axis < x.dim() and x.dtype != torch.bool
    out = torch.zeros(x.shape, dtype=x.dtype)
    if x.numel() == 0:
        return out
    x = x if x.is_contiguous() else x.contiguous()
    size, stride = x.shape[axis], x.stride(axis)
    if fixed and size == 1:
        stride = 1
    count = x.numel() // size // stride
    covered = count * size * stride
    slabs = x.reshape(-1)[:covered].reshape(count, size, stride)
    sums = (slabs.flip(1) if reverse else slabs).cumsum(1, dtype=x.dtype)
    out.view(-1)[:covered] = (sums.flip(1) if reverse else sums).reshape(-1)
    return out


def bad(x, axis=-1, reverse=False):
    return _kernel(x, axis, reverse, fixed=False)


def ok(x, axis=-1, reverse=False):
    return _kernel(x, axis, reverse, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.randn(8, 16, 32), 1


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-5)


def trigger():
    assert _right(ok, example())
    args = (torch.randn(1, 12)[:, 4:], 0)
    assert _right(ok, args)
    assert not _right(bad, args)
