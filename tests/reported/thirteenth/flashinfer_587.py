"""flashinfer-ai/flashinfer#587: fused add and RMSNorm stores the sum in the 16-bit residual and reads it back for the
second pass. The output is scaled from a value that has already been rounded, which costs precision.

Chosen: both tensors are updated in place and also returned; the variance comes from the unrounded sum; the fix keeps
that sum in fp32.
"""

import torch

from tests.reported.comparing import outputs_agree

in_place = ("x", "residual")


def reference(x, residual, weight, eps=1e-6):
    total = x.to(torch.promote_types(x.dtype, torch.float32)) + residual
    out = total * torch.rsqrt(total.pow(2).mean(-1, keepdim=True) + eps) * weight
    return x.copy_(out), residual.copy_(total)


def _kernel(x, residual, weight, eps, fixed):
    assert x.ndim == 2 and x.shape == residual.shape and weight.shape == x.shape[1:] and len(weight) > 0 and eps > 0
    assert x.dtype == residual.dtype == weight.dtype and x.dtype in (torch.float16, torch.bfloat16)
    assert x.is_contiguous() and residual.is_contiguous()
    total = x.float() + residual.float()
    rstd = torch.rsqrt((total * total).sum(1, keepdim=True) / len(weight) + eps)
    residual.copy_(total)
    x.copy_((total if fixed else residual.float()) * rstd * weight.float())
    return x, residual


def bad(x, residual, weight, eps=1e-6):
    return _kernel(x, residual, weight, eps, fixed=False)


def ok(x, residual, weight, eps=1e-6):
    return _kernel(x, residual, weight, eps, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.randn(19, 1024).half(), torch.randn(19, 1024).half(), torch.randn(1024).half()


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 5e-4, atol=1e-6)


def trigger():
    assert _right(ok, example())
    assert not _right(bad, example())
