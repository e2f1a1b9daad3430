"""ggml-org/llama.cpp#6527: the CUDA argsort, a bitonic network, asserted that the row length is a power of two, so a
model with three experts aborted. The later kernel pads the indices and sorts the padding last.

Chosen: descending order, as the router uses; ties go to the lower index and NaN sorts first, so that the result is
unique; the abort is an assert.
"""

import torch


def reference(x):
    return x.argsort(dim=-1, descending=True, stable=True).int()


def _kernel(x, fixed):
    assert x.dtype == torch.float32 and x.is_contiguous()
    columns = x.shape[-1]
    if not fixed:
        assert columns & (columns - 1) == 0
    levels = (columns - 1).bit_length()
    lane = torch.arange(1 << levels)
    padded = torch.nn.functional.pad(x, (0, len(lane) - columns), value=-torch.inf)
    order = lane.expand(padded.shape)
    for level in range(1, levels + 1):
        for bit in reversed(range(level)):
            other = order[..., lane ^ (1 << bit)]
            a, b = padded.gather(-1, order), padded.gather(-1, other)
            tie = (a == b) | (a.isnan() & b.isnan())
            leads = torch.where(tie, order < other, (a > b) | a.isnan())
            wants_leader = (lane >> bit & 1) == (lane >> level & 1)
            order = torch.where(leads == wants_leader, order, other)
    return order[..., :columns].int()


def bad(x):
    return _kernel(x, False)


def ok(x):
    return _kernel(x, True)


def example():
    torch.manual_seed(0)
    return (torch.randn(16, 8).softmax(-1),)


def trigger():
    assert torch.equal(ok(*example()), reference(*example()))
    x = torch.randn(16, 3).softmax(-1)
    assert torch.equal(ok(x), reference(x))
    try:
        bad(x)
    except AssertionError:
        return
    raise AssertionError("the faulty twin sorted three columns")
