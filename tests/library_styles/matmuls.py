"""Tiled matrix products with one rounding at the end."""

import torch
import torch.nn.functional as F

from . import Sound, sound
from .common import BF16, FP16, acc_dtype, cdiv, gemm, is_power_of_two, pad_to, randn, tiles, wide


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias):
        ctx.save_for_backward(x, weight, bias)
        out = x.new_empty(x.shape[0], weight.shape[0])
        for rows in tiles(out.shape[0], 256):
            for cols in tiles(out.shape[1], 256):
                acc = gemm(x[rows], weight[cols].T)
                out[rows, cols] = acc if bias is None else acc + wide(bias[cols])
        return out

    @staticmethod
    def backward(ctx, grad):
        x, weight, bias = ctx.saved_tensors
        need_x, need_weight, need_bias = ctx.needs_input_grad
        return (
            gemm(grad, weight).to(x.dtype) if need_x else None,
            gemm(grad.T, x).to(weight.dtype) if need_weight else None,
            wide(grad).sum(0).to(bias.dtype) if need_bias else None,
        )


@sound
def tiled_linear():
    def kernel(x, weight, bias=None):
        assert x.shape[-1] == weight.shape[1]
        return Linear.apply(x.reshape(-1, x.shape[-1]), weight, bias).view(*x.shape[:-1], weight.shape[0])

    def reference(x, weight, bias=None):
        return F.linear(x, weight, bias)

    shapes = [(2, 32, 128), (64, 128), (64,)]
    return Sound(kernel, reference, tuple(randn(*shape, dtype=BF16, grad=True) for shape in shapes))


@sound
def split_k_matmul():
    def kernel(a, b, split_k=4):
        assert a.shape[1] == b.shape[0]
        assert is_power_of_two(split_k), "the number of splits must be a power of two"
        span = 64 * cdiv(a.shape[1], 64 * split_k)
        left, right = pad_to(a, 1, 64), pad_to(b, 0, 64)
        workspace = a.new_empty((split_k, a.shape[0], b.shape[1]), dtype=acc_dtype(a))
        for split in range(split_k):
            inner = slice(split * span, (split + 1) * span)
            workspace[split] = gemm(left[:, inner], right[inner], 64)
        return workspace.sum(0).to(a.dtype)

    def reference(a, b, split_k=4):
        return a @ b

    def args(m=16, n=64, k=512):
        return randn(m, k, dtype=FP16), randn(k, n, dtype=FP16)

    return Sound(kernel, reference, args, {"split_k": 4})


@sound
def int8_weight_matmul():
    def kernel(x, weight, scales):
        """Each output channel's scale is applied in the epilogue."""
        assert weight.dtype == torch.int8
        assert x.shape[1] == weight.shape[1]
        assert x.shape[1] % 16 == 0, "the inner dimension must be a multiple of 16"
        out = x.new_empty(x.shape[0], weight.shape[0])
        for cols in tiles(weight.shape[0], 256):
            out[:, cols] = gemm(x, weight[cols].T.to(acc_dtype(x))) * wide(scales[cols])
        return out

    def reference(x, weight, scales):
        return (x.float() @ (weight.float() * scales.float()[:, None]).T).to(x.dtype)

    weight = torch.randint(-127, 128, (64, 128), dtype=torch.int8)
    return Sound(kernel, reference, (randn(16, 128, dtype=BF16), weight, torch.rand(64) * 0.01 + 0.001))
