"""Fused modules, each paired with a plain module that has the same parameters."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.function import once_differentiable

from . import Sound, sound
from .common import BF16, FP16, FP32, full, gemm, inverse_rms, randn, tiles, wide
from .norms import normalized_grad, standardize


def pair(fused, plain, dtype):
    """Move the parameters off their initial values and give both modules the same ones."""
    with torch.no_grad():
        for parameter in plain.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.05)
    fused.load_state_dict(plain.state_dict())
    return fused.to(dtype), plain.to(dtype)


def normalize(x, eps, centred):
    if centred:
        return standardize(x, eps)
    rstd = inverse_rms(x, eps)
    return x * rstd, rstd


class RowNorm(torch.autograd.Function):
    """Layer norm or RMS norm. Tiles of rows give partial sums of the parameters' gradients."""

    @staticmethod
    def forward(ctx, x, weight, bias, eps, centred):
        ctx.save_for_backward(x, weight, bias)
        ctx.eps, ctx.centred = eps, centred
        out = x.new_empty(x.shape)
        for rows in tiles(len(x), 256):
            y = normalize(wide(x[rows]), eps, centred)[0] * wide(weight)
            out[rows] = y if bias is None else y + wide(bias)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        x, weight, bias = ctx.saved_tensors
        dx, dw, db = torch.empty_like(x), full(weight, weight.shape), full(weight, weight.shape)
        for rows in tiles(len(x), 256):
            dy = wide(grad[rows])
            normed, rstd = normalize(wide(x[rows]), ctx.eps, ctx.centred)
            dx[rows] = normalized_grad(dy * wide(weight), normed, rstd, ctx.centred)
            dw += (dy * normed).sum(0)
            db += dy.sum(0)
        return dx, dw.to(weight.dtype), None if bias is None else db.to(bias.dtype), None, None


class FusedNorm(nn.Module):
    def __init__(self, hidden, eps, centred):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(hidden))
        self.bias = nn.Parameter(torch.zeros(hidden)) if centred else None
        self.eps, self.centred = eps, centred

    def forward(self, x):
        assert x.shape[-1] == len(self.weight)
        return RowNorm.apply(x.reshape(-1, x.shape[-1]), self.weight, self.bias, self.eps, self.centred).view(x.shape)


@sound
def rms_norm_module():
    modules = pair(FusedNorm(128, 1e-6, centred=False), nn.RMSNorm(128, eps=1e-6), BF16)
    return Sound(*modules, (randn(2, 16, 128, dtype=BF16, grad=True),))


@sound
def layer_norm_module():
    def args(batch=4, length=16):
        return (randn(batch, length, 256, dtype=FP32, grad=True),)

    return Sound(*pair(FusedNorm(256, 1e-5, centred=True), nn.LayerNorm(256), FP32), args)


class MLP(nn.Module):
    def __init__(self, hidden, inner):
        super().__init__()
        self.gate_proj = nn.Linear(hidden, inner, bias=False)
        self.up_proj = nn.Linear(hidden, inner, bias=False)
        self.down_proj = nn.Linear(inner, hidden, bias=False)

    def forward(self, x):
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class FusedMLP(MLP):
    """Holds one tile of the inner activations at a time."""

    def forward(self, x):
        assert x.shape[-1] == self.gate_proj.in_features
        loaded, acc = wide(x), full(x, x.shape)
        for inner in tiles(self.gate_proj.out_features, 64):
            gate, up = gemm(loaded, self.gate_proj.weight[inner].T), gemm(loaded, self.up_proj.weight[inner].T)
            acc = acc + gemm(gate * gate.sigmoid() * up, self.down_proj.weight[:, inner].T)
        return acc.to(x.dtype)


@sound
def swiglu_mlp_module():
    return Sound(*pair(FusedMLP(64, 128), MLP(64, 128), FP16), (randn(2, 16, 64, dtype=FP16, grad=True),))
