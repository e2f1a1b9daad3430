"""ggml-org/llama.cpp#20480: the OpenCL L2 norm clamps the sum of squares to eps before the square root instead of
clamping the norm after it, which is wrong for rows that are small next to eps or its root.

Chosen: 64 work items a row, and eps 1e-6 in the example.
"""

import torch
import torch.nn.functional as F

kwargs = {"eps": 1e-6}


def reference(x, eps):
    return F.normalize(x, dim=-1, eps=eps)


def _kernel(x, eps, fixed):
    assert eps >= 0 and x.shape[-1] > 0
    row = x.float()
    per_item = F.pad(row * row, (0, -x.shape[-1] % 64)).unflatten(-1, (-1, 64)).sum(-2)
    total = per_item.sum(-1, keepdim=True)
    norm = total.sqrt().clamp(min=eps) if fixed else total.clamp(min=eps).sqrt()
    return (row * (1 / norm)).to(x.dtype)


def bad(x, eps):
    return _kernel(x, eps, fixed=False)


def ok(x, eps):
    return _kernel(x, eps, fixed=True)


def example():
    torch.manual_seed(0)
    return (torch.randn(3, 4, 5, 64),)


def _right(fn, x, eps):
    return torch.allclose(fn(x, eps).double(), reference(x.double(), eps), rtol=1e-5, atol=0)


def trigger():
    assert _right(ok, *example(), **kwargs)
    assert _right(bad, *example(), **kwargs)
    x = torch.rand(3, 4, 5, 64) * 2 - 1
    for args in ((x, 10.0), (x * 1e-4, 1e-6)):  # upstream's test, then the same fault at an everyday eps
        assert _right(ok, *args)
        assert not _right(bad, *args)
