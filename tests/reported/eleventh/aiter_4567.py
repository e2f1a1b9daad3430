"""ROCm/aiter#4567: the 2-D layer norm reads its weight and bias as the input's dtype without checking theirs, so fp32
parameters beside a bf16 input are read as pairs of bf16 and the output is silently corrupt.

Chosen: the fix converts the parameters, where the report's rejects them.
"""

import torch

from tests.reported.comparing import outputs_agree


def reference(x, weight, bias, eps=1e-5):
    wide = torch.promote_types(x.dtype, torch.float32)
    return torch.nn.functional.layer_norm(x.to(wide), x.shape[-1:], weight.to(wide), bias.to(wide), eps).to(x.dtype)


def _kernel(x, weight, bias, eps, fixed):
    assert x.ndim == 2 and x.shape[1] > 0 and weight.shape == bias.shape == x.shape[1:] and eps > 0
    assert x.dtype in (torch.float16, torch.bfloat16)
    if not fixed:
        weight, bias = (p.contiguous().view(x.dtype)[: x.shape[1]] for p in (weight, bias))
    centred = x.float() - x.float().mean(1, keepdim=True)
    unit = centred * (centred.square().mean(1, keepdim=True) + eps).rsqrt()
    return (unit * weight.float() + bias.float()).to(x.dtype)


def bad(x, weight, bias, eps=1e-5):
    return _kernel(x, weight, bias, eps, fixed=False)


def ok(x, weight, bias, eps=1e-5):
    return _kernel(x, weight, bias, eps, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.randn(16, 256).bfloat16(), torch.randn(256).bfloat16(), torch.randn(256).bfloat16()


def trigger():
    assert outputs_agree(reference, ok, example(), 1e-2)
    args = example()[0], torch.randn(256), torch.randn(256)
    assert outputs_agree(reference, ok, args, 1e-2)
    assert not outputs_agree(reference, bad, args, 1e-2)
