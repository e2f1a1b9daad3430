"""ml-explore/mlx#4254: an axis of length one may have any stride in an array that counts as contiguous, as in a slice
of one row. The GPU scan over such an axis takes the stride for the number of columns, and writes that many elements
into an output that was sized for the slice.

Chosen: the caller passes the output, so that its neighbours in memory can be seen. Reads past the input's storage give
zeros and writes past the output's storage are dropped. The number of slabs is right here; #4419 is about that.
"""

import torch

in_place = ["out"]


def reference(x, axis, out):
    return out.copy_(x.cumsum(axis))


def _memory(a):
    """Everything from a's first element to the end of its storage."""
    return a.as_strided((a.untyped_storage().nbytes() // a.element_size() - a.storage_offset(),), (1,))


def _kernel(x, axis, out, fixed):
    assert x.dtype == out.dtype == torch.float32 and x.numel() > 0 and -x.ndim <= axis < x.ndim
    assert out.shape == x.shape and out.is_contiguous()
    if not x.is_contiguous() or x.stride(axis) == 0:
        x = x.clone(memory_format=torch.contiguous_format)
    size, stride = x.shape[axis], x.stride(axis)
    slabs = -(-x.numel() // (size * stride))
    reach = slabs * size * stride
    read = _memory(x)[:reach]
    scanned = torch.nn.functional.pad(read, (0, reach - len(read))).view(slabs, size, stride).cumsum(1).flatten()
    target = _memory(out)[: x.numel() if fixed else reach]
    target.copy_(scanned[: len(target)])
    return out


def bad(x, axis, out):
    return _kernel(x, axis, out, fixed=False)


def ok(x, axis, out):
    return _kernel(x, axis, out, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.randn(32, 64), 0, torch.zeros(32, 64)


def _right(kernel, args):
    x, axis, _ = args
    heap = torch.full((x.numel() + 128,), 7.0)
    got = kernel(x, axis, heap[: x.numel()].view(x.shape))
    want = reference(x.double(), axis, torch.zeros(x.shape, dtype=torch.float64))
    return torch.allclose(got.double(), want, rtol=1e-5, atol=1e-5) and bool((heap[x.numel() :] == 7).all())


def trigger():
    assert _right(ok, example())
    args = torch.randn(1, 64)[:, 57:], 0, torch.zeros(1, 7)
    assert _right(ok, args)
    assert not _right(bad, args)
