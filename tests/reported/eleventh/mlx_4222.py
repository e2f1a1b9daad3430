"""ml-explore/mlx#4222: nan_to_num takes the default stand-in for infinity from the standard library's numeric limits,
which do not know the two 16-bit types and answer zero. Infinities in fp16 and bf16 become 0.

Chosen: fp16 for the example.
"""

import torch


def reference(x, nan=0.0, posinf=None, neginf=None):
    return torch.nan_to_num(x, nan, posinf, neginf)


def _kernel(x, nan, posinf, neginf, fixed):
    assert x.dtype in (torch.float32, torch.float16, torch.bfloat16)
    largest = torch.finfo(x.dtype).max if fixed or x.dtype == torch.float32 else 0.0
    out = x.masked_fill(x.isnan(), nan).masked_fill(x == torch.inf, largest if posinf is None else posinf)
    return out.masked_fill(x == -torch.inf, -largest if neginf is None else neginf)


def bad(x, nan=0.0, posinf=None, neginf=None):
    return _kernel(x, nan, posinf, neginf, fixed=False)


def ok(x, nan=0.0, posinf=None, neginf=None):
    return _kernel(x, nan, posinf, neginf, fixed=True)


def example():
    torch.manual_seed(0)
    x = torch.randn(4, 16).half()
    x[0, 1], x[1, 2], x[2, 3] = torch.nan, torch.inf, -torch.inf
    return (x,)


def trigger():
    # The answer depends on the dtype, so the reference is not widened.
    (x,) = example()
    assert torch.equal(ok(x), reference(x))
    assert not torch.equal(bad(x), reference(x))
    assert torch.equal(bad(x.float()), reference(x.float()))
