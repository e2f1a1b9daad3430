"""ml-explore/mlx#4366: the GPU sort chose its contiguous kernel for any input stored without gaps. That kernel finds
row r at r times one stride, so a view with permuted outer axes got sorted rows holding another row's data.

Chosen: the sort runs along the last axis; the single stride is the smallest among the outer axes; the contiguous
kernel also needs the sorted axis to have the smallest or largest stride. Rests on the report's text alone.
"""

import torch


def reference(x):
    return x.sort(-1).values


def _dense(x):
    return x.permute(sorted(range(x.dim()), key=lambda axis: -x.stride(axis))).is_contiguous()


def _kernel(x, fixed):
    assert x.dim() >= 1
    outer = [(size, stride) for size, stride in zip(x.shape[:-1], x.stride()[:-1]) if size > 1]
    strides = [stride for _, stride in outer]
    simple = bool(outer) and _dense(x) and not min(strides) < x.stride(-1) < max(strides)
    if fixed:
        simple = simple and all(a[1] == b[0] * b[1] for a, b in zip(outer, outer[1:]))
    shape = x.shape[:-1].numel(), x.shape[-1]
    rows = x.as_strided(shape, (min(strides), x.stride(-1))) if simple else x.reshape(shape)
    return rows.sort(-1).values.reshape(x.shape)


def bad(x):
    return _kernel(x, False)


def ok(x):
    return _kernel(x, True)


def example():
    torch.manual_seed(0)
    return (torch.randn(3, 4, 32),)


def trigger():
    (x,) = example()
    assert torch.equal(ok(x), reference(x))
    x = x.transpose(0, 1)
    assert torch.equal(ok(x), reference(x))
    assert not torch.equal(bad(x), reference(x))
