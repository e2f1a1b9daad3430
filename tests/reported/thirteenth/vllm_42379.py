"""vllm-project/vllm#42379: RMSNorm is specified to round the normalised row to the weight's dtype and to multiply in
that dtype. A change made the CUDA kernel multiply in fp32 and round once, so its 16-bit results drift from the
specification, layer after layer.

Chosen: the kernel without a residual. The fault is one of rounding order, and the faulty kernel is the closer of the
two to fp64, so the trigger holds both against the reference in the input's own dtype.
"""

import torch


def reference(x, weight, eps=1e-6):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    unit = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)
    return unit.to(weight.dtype) * weight


def _kernel(x, weight, eps, fixed):
    assert x.dtype == weight.dtype and x.dtype in (torch.float16, torch.bfloat16, torch.float32)
    assert weight.shape == x.shape[-1:] and len(weight) > 0 and eps > 0
    rows = x.reshape(-1, len(weight)).float()
    unit = rows * torch.rsqrt((rows * rows).sum(1, keepdim=True) / len(weight) + eps)
    out = unit.to(x.dtype) * weight if fixed else (unit * weight.float()).to(x.dtype)
    return out.reshape(x.shape)


def bad(x, weight, eps=1e-6):
    return _kernel(x, weight, eps, fixed=False)


def ok(x, weight, eps=1e-6):
    return _kernel(x, weight, eps, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.randn(7, 768).bfloat16(), (1 + 0.1 * torch.randn(768)).bfloat16()


def _right(kernel, args):
    return (kernel(*args) != reference(*args)).float().mean() < 1e-3


def trigger():
    assert _right(ok, example())
    args = torch.randn(64, 128).bfloat16(), (2 * torch.randn(128)).bfloat16()
    assert _right(ok, args)
    assert not _right(bad, args)
