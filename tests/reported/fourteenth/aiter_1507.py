"""ROCm/aiter#1507: the RMSNorm stage of the fused all-reduce keeps input plus residual in the 16-bit type between its
two passes. The sum of squares comes from the fp32 values, but the output is made from the rounded ones and so is
rounded twice.

Chosen: the stage alone, on an input that is already reduced.
"""

import torch


def reference(x, residual, weight, eps):
    total = x.to(torch.promote_types(x.dtype, torch.float32)) + residual
    out = total * (total.square().mean(-1, keepdim=True) + eps).rsqrt() * weight
    return out.to(x.dtype), total.to(x.dtype)


def _kernel(x, residual, weight, eps, fixed):
    assert x.ndim == 2 and residual.shape == x.shape and weight.shape == x.shape[1:]
    assert x.dtype == residual.dtype == weight.dtype and x.dtype in (torch.float16, torch.bfloat16)
    rows, width = x.shape
    assert width % 512 == 0 and 512 <= width <= 16384
    total = x.float() + residual.float()
    squares = total.square().reshape(rows, width // 8, 8).sum(2).sum(1, keepdim=True)
    kept = total if fixed else total.to(x.dtype).float()
    return (kept * weight.float() * (squares / width + eps).rsqrt()).to(x.dtype), total.to(x.dtype)


def bad(x, residual, weight, eps):
    return _kernel(x, residual, weight, eps, fixed=False)


def ok(x, residual, weight, eps):
    return _kernel(x, residual, weight, eps, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.randn(16, 4096).half(), torch.randn(16, 4096).half(), torch.randn(4096).half(), 1e-6


def _right(kernel, args):
    want = reference(*(a.double() if torch.is_tensor(a) and a.is_floating_point() else a for a in args))
    pairs = zip(kernel(*args), want, strict=True)
    return all(torch.allclose(a.double(), b.double(), rtol=1.01 * 2**-11, atol=1e-7) for a, b in pairs)


def trigger():
    assert _right(ok, example())
    args = example()  # the tolerance allows one rounding to fp16
    assert _right(ok, args)
    assert not _right(bad, args)
