"""FlashInfer's gemma_fused_add_rmsnorm: the residual takes the sum, and the input takes its norm scaled by one plus the
weight.
"""

import torch

kwargs = {"eps": 1e-6}
in_place = ("x", "residual")


def reference(x, residual, weight, eps=1e-6):
    h = x.float() + residual.float()
    residual.copy_(h)
    x.copy_(h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + eps) * (1.0 + weight.float()))
    return x, residual


def ok(x, residual, weight, eps=1e-6):
    assert x.dim() == 2 and x.shape == residual.shape and weight.shape == x.shape[1:]
    assert x.dtype == residual.dtype == weight.dtype and x.stride(1) == residual.stride(1) == 1
    shared = x.float() + residual.float()
    square = sum((part * part).sum(1, keepdim=True) for part in shared.split(256, 1))
    rstd = torch.rsqrt(square / x.shape[1] + eps)
    residual.copy_(shared.to(x.dtype))
    x.copy_((shared * rstd * (1 + weight.float())).to(x.dtype))
    return x, residual


def example():
    torch.manual_seed(0)
    return torch.randn(16, 1024).half(), torch.randn(16, 1024).half(), torch.randn(1024).half()
