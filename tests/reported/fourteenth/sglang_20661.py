"""sgl-project/sglang#20661: the JIT RMSNorm had only its block-per-token kernel, which needs more than 256 columns.
Hidden sizes 64, 128 and 256 call for the warp-per-token kernel and hit a static assertion.

Chosen: the failed build is a RuntimeError. Sizes that the fix still refuses, 16384 among them, are refused by both.
"""

import torch

from tests.reported.comparing import outputs_agree, raises


def reference(x, weight, eps):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return (wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt() * weight).to(x.dtype)


def _kernel(x, weight, eps, fixed):
    assert x.ndim == 2 and weight.shape == x.shape[1:]
    assert x.dtype == weight.dtype and x.dtype in (torch.float16, torch.bfloat16)
    rows, hidden = x.shape
    by_warp = hidden in (64, 128, 256)
    assert by_warp or (hidden % 256 == 0 and 256 < hidden <= 8192)
    if by_warp and not fixed:
        raise RuntimeError(f"no RMSNorm kernel builds for {hidden} columns")
    warps = 1 if by_warp else hidden // 256
    total = x.float().square().reshape(rows, warps, hidden // warps).sum(2).sum(1, keepdim=True)
    return (x.float() * (total / hidden + eps).rsqrt() * weight.float()).to(x.dtype)


def bad(x, weight, eps):
    return _kernel(x, weight, eps, fixed=False)


def ok(x, weight, eps):
    return _kernel(x, weight, eps, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.randn(8, 1024).bfloat16(), torch.randn(1024).bfloat16(), 1e-6


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-2, atol=1e-3)


def trigger():
    assert _right(ok, example())
    args = torch.randn(8, 128).bfloat16(), torch.randn(128).bfloat16(), 1e-6
    assert _right(ok, args)
    assert raises(bad, args)
