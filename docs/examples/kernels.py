"""The kernels that the docs check."""

import torch
import torch.nn.functional as F


def bias_gelu(x, bias):
    return F.gelu(x.float() + bias.float()).to(x.dtype)


def half_norm(x, normalized_shape, weight=None, bias=None, eps=1e-5):
    """A faulty LayerNorm: it squares in the input's dtype."""
    dims = tuple(range(-len(normalized_shape), 0))
    centred = x.float() - x.float().mean(dims, keepdim=True)
    variance = centred.to(x.dtype).square().float().mean(dims, keepdim=True)
    y = centred * torch.rsqrt(variance + eps)
    y = y if weight is None else y * weight.float()
    return (y if bias is None else y + bias.float()).to(x.dtype)


def fused_rms(rows, gain, epsilon):
    """Stands for a library's kernel: half-precision matrices of two widths only, and always a gain."""
    assert rows.dtype != torch.float32
    assert rows.shape[1:] in ((256,), (1024,))
    return F.rms_norm(rows.float(), gain.shape, gain.float(), epsilon).to(rows.dtype)


def rms_norm(input, normalized_shape, weight, eps):
    return fused_rms(input.reshape(-1, input.shape[-1]), weight, eps).view(input.shape)


def swiglu(gate, up):
    return (torch.nn.functional.silu(gate.float()) * up).to(gate.dtype)


def my_rms_norm(x, weight):
    """It squares in the input's dtype."""
    mean_square = x.square().float().mean(-1, keepdim=True)
    return (x * torch.rsqrt(mean_square + 1e-6) * weight).to(x.dtype)
