"""Normalisation kernels."""

import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable

from . import Sound, sound
from .common import BF16, FP16, inverse_rms, randn, wide


def standardize(x, eps):
    """Rows of zero mean and unit variance. Shifting by the first element keeps a large mean from costing digits."""
    x = x - x[..., :1]
    x = x - x.mean(-1, keepdim=True)
    rstd = inverse_rms(x, eps)
    return x * rstd, rstd


def normalized_grad(grad, normed, rstd, centred):
    if centred:
        grad = grad - grad.mean(-1, keepdim=True)
    return (grad - normed * (grad * normed).mean(-1, keepdim=True)) * rstd


class GroupNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, groups, weight, bias, eps):
        ctx.save_for_backward(x, weight, bias)
        ctx.groups, ctx.eps = groups, eps
        normed, _ = standardize(wide(x).flatten(1).unflatten(1, (groups, -1)), eps)
        return (normed.reshape(x.shape) * wide(weight)[:, None] + wide(bias)[:, None]).to(x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        x, weight, bias = ctx.saved_tensors
        grad = wide(grad)
        normed, rstd = standardize(wide(x).flatten(1).unflatten(1, (ctx.groups, -1)), ctx.eps)
        dx = normalized_grad((grad * wide(weight)[:, None]).reshape(normed.shape), normed, rstd, centred=True)
        dw, db = (grad * normed.reshape(x.shape)).sum((0, 2)), grad.sum((0, 2))
        return dx.reshape(x.shape).to(x.dtype), None, dw.to(weight.dtype), db.to(bias.dtype), None


@sound
def group_norm():
    def kernel(x, num_groups, weight, bias, eps=1e-5):
        assert x.shape[1] % num_groups == 0, "channels must divide into the groups"
        return GroupNorm.apply(x.unsqueeze(-1).flatten(2), num_groups, weight, bias, eps).reshape(x.shape)

    def reference(x, num_groups, weight, bias, eps=1e-5):
        return F.group_norm(x, num_groups, weight, bias, eps)

    x, weight, bias = (randn(*shape, dtype=FP16, grad=True) for shape in [(2, 32, 8, 8), (32,), (32,)])
    return Sound(kernel, reference, (x, 8, weight, bias))


@sound
def gated_rms_norm():
    def kernel(x, gate, weight, eps=1e-5, norm_before_gate=True):
        assert x.shape == gate.shape
        y, z = wide(x), wide(gate)
        z = z * z.sigmoid()
        if not norm_before_gate:
            y = y * z
        y = y * inverse_rms(y, eps) * wide(weight)
        return (y * z if norm_before_gate else y).to(x.dtype)

    def reference(x, gate, weight, eps=1e-5, norm_before_gate=True):
        if norm_before_gate:
            return F.rms_norm(x, x.shape[-1:], weight, eps) * F.silu(gate)
        return F.rms_norm(x * F.silu(gate), x.shape[-1:], weight, eps)

    def args(tokens=32, hidden=128):
        return tuple(randn(*s, dtype=BF16, grad=True) for s in [(tokens, hidden), (tokens, hidden), (hidden,)])

    return Sound(kernel, reference, args, {"norm_before_gate": True})
