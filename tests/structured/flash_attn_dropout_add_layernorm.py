"""flash-attention's dropout_add_layer_norm with a given keep mask, a stochastic-depth row scale and LayerScale. It
returns the norm and the fp32 residual stream.
"""

import torch
import torch.nn.functional as F

kwargs = {"dropout_p": 0.1, "eps": 1e-5}


def reference(x, residual, keep, rowscale, layerscale, weight, bias, dropout_p, eps=1e-5):
    h = x.float() * rowscale.float()[..., None] * layerscale.float() * keep / (1 - dropout_p) + residual
    return F.layer_norm(h, h.shape[-1:], weight.float(), bias.float(), eps).to(x.dtype), h


def ok(x, residual, keep, rowscale, layerscale, weight, bias, dropout_p, eps=1e-5):
    n = x.shape[-1]
    assert n % 8 == 0 and n <= 8192 and 0 <= dropout_p < 1
    assert x.shape == residual.shape == keep.shape and rowscale.shape == x.shape[:-1]
    assert layerscale.shape == weight.shape == bias.shape == (n,)
    assert keep.dtype == torch.bool and residual.dtype == torch.float32 and rowscale.dtype == x.dtype
    assert x.is_contiguous() and residual.is_contiguous() and keep.is_contiguous()
    h = torch.where(keep, x.float() * rowscale.float()[..., None] * (1 / (1 - dropout_p)), 0)
    h = h * layerscale.float() + residual
    centred = h - h.sum(-1, keepdim=True) / n
    rstd = torch.rsqrt((centred * centred).sum(-1, keepdim=True) / n + eps)
    return (centred * rstd * weight.float() + bias.float()).to(x.dtype), h


def example():
    torch.manual_seed(0)
    return (
        torch.randn(2, 32, 256).bfloat16(),
        torch.randn(2, 32, 256),
        torch.rand(2, 32, 256) > 0.1,
        ((torch.rand(2, 32) < 0.87) / 0.87).bfloat16(),
        *(torch.randn(256).bfloat16() for _ in range(3)),
    )
