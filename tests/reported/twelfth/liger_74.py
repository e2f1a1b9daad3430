"""linkedin/Liger-Kernel#74: the RMSNorm kernel multiplies by the weight as Llama does, and is also put in place of
Gemma's norm, which multiplies by one plus the weight. The offset is lost.

Chosen: the model's offset is an argument, 0 for Llama and 1 for Gemma, that the faulty kernel never reads; the
arithmetic is fp32 and the gradients come from autograd.
"""

import torch
from torch.nn.functional import pad

from tests.reported.comparing import outputs_agree


def reference(x, weight, eps=1e-6, offset=0.0):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    unit = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    return (unit * (offset + weight.to(wide.dtype))).to(x.dtype)


def _kernel(x, weight, eps, offset, fixed):
    assert x.ndim >= 1 and weight.shape == x.shape[-1:] and 0 < len(weight) <= 65536 and eps > 0
    assert all(a.dtype in (torch.float16, torch.bfloat16, torch.float32) for a in (x, weight))
    width = len(weight)
    tail = (0, (1 << (width - 1).bit_length()) - width)
    rows, gain = pad(x.reshape(-1, width).float(), tail), pad(weight.float(), tail)
    rstd = torch.rsqrt((rows * rows).sum(1, keepdim=True) / width + eps)
    out = rows * rstd * (gain + offset if fixed else gain)
    return out[:, :width].to(x.dtype).contiguous().view(x.shape)


def bad(x, weight, eps=1e-6, offset=0.0):
    return _kernel(x, weight, eps, offset, fixed=False)


def ok(x, weight, eps=1e-6, offset=0.0):
    return _kernel(x, weight, eps, offset, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.randn(2, 16, 128).requires_grad_(), torch.ones(128).requires_grad_()


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-5)


def trigger():
    assert _right(ok, example())
    args = torch.randn(2, 16, 128), torch.randn(128) / 10, 1e-6, 1.0
    assert _right(ok, args)
    assert not _right(bad, args)
