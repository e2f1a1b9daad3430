"""ggml-org/llama.cpp#11824: the CPU clamp deals rows out to the threads in turn, but every thread except the first
returns at once, so only every n-th row is clamped.

Chosen: four threads, run one after another; the op is in place, as in ggml; the example has the shape of a
backend test.
"""

import torch

THREADS = 4
in_place = ["x"]


def reference(x, low, high):
    return x.clamp_(low, high)


def _kernel(x, low, high, fixed):
    assert low <= high and x.dim() > 0 and x.numel() > 0 and x.is_contiguous()
    rows = x.view(-1, x.shape[-1])
    for thread in range(THREADS):
        if thread != 0 and not fixed:
            continue
        mine = rows[thread::THREADS]
        mine.copy_(torch.where(mine < low, low, torch.where(mine > high, high, mine)))
    return x


def bad(x, low, high):
    return _kernel(x, low, high, False)


def ok(x, low, high):
    return _kernel(x, low, high, True)


def example():
    return torch.randn(3, 4, 5, 10), -0.5, 0.5


def trigger():
    torch.manual_seed(0)
    x, low, high = example()
    want = reference(x.double(), low, high)
    assert torch.equal(ok(x.clone(), low, high).double(), want)
    assert not torch.equal(bad(x.clone(), low, high).double(), want)
    assert torch.equal(bad(x.flatten().clone(), low, high).double(), want.flatten())
