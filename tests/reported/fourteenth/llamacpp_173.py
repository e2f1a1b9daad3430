"""ggml-org/llama.cpp#173: the op that served as LLaMA's RMS norm subtracts the row's mean first, which makes it a layer
norm. The two are close only while the mean is near zero.

Chosen: epsilon is an argument; sums are in fp64, as in ggml on the CPU.
"""

import torch

from tests.reported.comparing import outputs_agree


def reference(x, eps):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def _kernel(x, eps, fixed):
    assert 1 <= x.ndim <= 4 and x.numel() > 0 and x.dtype == torch.float32 and x.stride(-1) == 1
    row = x.double()
    if not fixed:
        row = row - row.mean(-1, keepdim=True)
    return row.float() * (row.square().mean(-1, keepdim=True) + eps).rsqrt().float()


def bad(x, eps):
    return _kernel(x, eps, fixed=False)


def ok(x, eps):
    return _kernel(x, eps, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.randn(8, 4096), 1e-6


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-5, atol=1e-6)


def trigger():
    assert _right(ok, example())
    args = torch.randn(8, 4096) + 1, 1e-6
    assert _right(ok, args)
    assert not _right(bad, args)
