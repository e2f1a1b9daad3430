"""ROCm/aiter#5044 (cause in #5290): the HIP RMSNorm rounds the bound on a row up to whole four-byte words. With an odd
number of 16-bit columns, the first element of the next row is counted in the sum of squares.

Chosen: the stray read alone. The same bound lets a store race with the next row's own, and here the owner always wins.
The read past the last row gives zero.
"""

import torch

from tests.reported.comparing import outputs_agree


def reference(x, weight, eps):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return (wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt() * weight).to(x.dtype)


def _kernel(x, weight, eps, fixed):
    assert x.ndim == 2 and x.numel() > 0 and x.is_contiguous() and weight.shape == x.shape[1:]
    assert x.dtype == weight.dtype and x.dtype in (torch.float16, torch.bfloat16)
    width = x.shape[1]
    bound = width if fixed or width > 8192 else width + width % 2  # wider rows go to another kernel
    window = torch.nn.functional.pad(x.float().flatten(), (0, bound - width)).unfold(0, bound, width)
    inverse = (window.square().sum(1, keepdim=True) / width + eps).rsqrt()
    return (window[:, :width] * inverse * weight.float()).to(x.dtype)


def bad(x, weight, eps):
    return _kernel(x, weight, eps, fixed=False)


def ok(x, weight, eps):
    return _kernel(x, weight, eps, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.randn(8, 768).half(), torch.randn(768).half(), 1e-6


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 2e-3, atol=1e-4)


def trigger():
    assert _right(ok, example())
    x = torch.randn(7, 769).half()
    x[3, 0] = 30
    args = x, torch.randn(769).half(), 1e-6
    assert _right(ok, args)
    assert not _right(bad, args)
