"""ml-explore/mlx#4419 (fixed in #4420): the Metal scan divides its grid by the size of one scanned slab, axis by axis,
and cannot remove a factor that is spread over several axes. The surplus thread groups write past the output, here into
a triangular mask that was evaluated with it.

Chosen: the function returns the cumsum and the n by n mask, which lie one after the other in a heap, aligned to 256
bytes. Reads past the input give zeros, and writes past the heap are dropped.
"""

import torch

from tests.reported.comparing import outputs_agree

ALIGN = 64  # floats


def reference(x, axis, n):
    return x.cumsum(axis), torch.ones(n, n, dtype=x.dtype).tril()


def _slabs(shape, divisor):
    count = 1
    for extent in shape:
        if divisor % extent == 0:
            divisor //= extent
            continue
        count *= extent
        if count % divisor == 0:
            count, divisor = count // divisor, 1
    return -(-count // divisor) * divisor


def _kernel(x, axis, n, fixed):
    assert x.dtype == torch.float32 and x.numel() > 0 and -x.ndim <= axis < x.ndim and n >= 0
    order = sorted(range(x.ndim), key=lambda d: -x.stride(d))
    if not x.permute(order).is_contiguous():
        x, order = x.contiguous(), list(range(x.ndim))
    stored = x.permute(order)
    size, stride = x.shape[axis], stored.shape[order.index(axis % x.ndim) + 1 :].numel()
    slab, count = size * stride, x.numel()
    start = -(-count // ALIGN) * ALIGN
    heap = torch.cat([torch.zeros(start), torch.ones(n, n).tril().flatten()])
    slabs = count // slab if fixed else min(_slabs(x.shape, slab), -(-len(heap) // slab))
    read = torch.nn.functional.pad(stored.flatten(), (0, slabs * slab - count))
    written = read.view(slabs, size, stride).cumsum(1).flatten()[: len(heap)]
    heap[: len(written)] = written
    out = heap[:count].view(stored.shape).permute([order.index(d) for d in range(x.ndim)])
    return out.clone(), heap[start:].view(n, n).clone()


def bad(x, axis, n):
    return _kernel(x, axis, n, fixed=False)


def ok(x, axis, n):
    return _kernel(x, axis, n, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.randn(32, 32, 32), 1, 32


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-5)


def trigger():
    assert _right(ok, example())
    args = torch.ones(2, 9, 4).transpose(1, 2), -1, 9
    assert _right(ok, args)
    assert not _right(bad, args)
    assert bad(*args)[1].sum(1).tolist() == [0, 0, 3, 4, 5, 6, 7, 8, 9]
