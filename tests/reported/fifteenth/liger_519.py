"""linkedin/Liger-Kernel#519: LayerNorm loads a row into a power-of-two block padded with zeros and subtracts the mean
from every lane. Each padding lane then adds the squared mean to the variance.

Chosen: the forward alone, in fp32 inside.
"""

import torch
import torch.nn.functional as F

from tests.reported.comparing import outputs_agree


def reference(x, weight, bias, eps):
    wide = torch.promote_types(x.dtype, torch.float32)
    return F.layer_norm(x.to(wide), x.shape[-1:], weight.to(wide), bias.to(wide), eps).to(x.dtype)


def _kernel(x, weight, bias, eps, fixed):
    assert x.ndim >= 1 and x.numel() > 0 and weight.shape == bias.shape == x.shape[-1:]
    assert x.dtype in (torch.float16, torch.bfloat16, torch.float32)
    width = x.shape[-1]
    block = 1 << (width - 1).bit_length()
    assert block <= 65536
    lanes = F.pad(x.float(), (0, block - width))
    centred = lanes - lanes.sum(-1, keepdim=True) / width
    if fixed:
        centred = torch.where(torch.arange(block) < width, centred, 0)
    rstd = (centred.square().sum(-1, keepdim=True) / width + eps).rsqrt()
    return (centred[..., :width] * rstd * weight.float() + bias.float()).to(x.dtype)


def bad(x, weight, bias, eps):
    return _kernel(x, weight, bias, eps, fixed=False)


def ok(x, weight, bias, eps):
    return _kernel(x, weight, bias, eps, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.randn(2, 8, 128), torch.randn(128), torch.randn(128), 1e-6


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-4, atol=1e-5)


def trigger():
    assert _right(ok, example())
    args = torch.randn(2, 8, 1536) + 1, torch.randn(1536), torch.randn(1536), 1e-6
    assert _right(ok, args)
    assert not _right(bad, args)
