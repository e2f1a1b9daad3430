"""RMSNorm in Triton: it loads any dtype, works in fp32, and rounds once as it stores."""

import math

import torch
import triton
import triton.language as tl


@triton.jit
def load_tile(X, W, rows, width, eps, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, WIDTH)[None, :]
    at, inside = row * width + column, (row < rows) & (column < width)
    x = tl.load(X + at, inside, 0).to(tl.float32)
    w = tl.load(W + column, column < width, 0).to(tl.float32)
    scale = tl.where(row < rows, tl.rsqrt(tl.sum(x * x, 1)[:, None] / width + eps), 0)
    return at, inside, x * scale, w, scale


@triton.jit
def forward_kernel(X, W, Y, rows, width, eps, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    at, inside, unit, w, _ = load_tile(X, W, rows, width, eps, ROWS, WIDTH)
    tl.store(Y + at, unit * w, inside)


@triton.jit
def backward_kernel(X, W, DY, DX, DW, rows, width, eps, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    at, inside, unit, w, scale = load_tile(X, W, rows, width, eps, ROWS, WIDTH)
    dy = tl.load(DY + at, inside, 0).to(tl.float32)
    tl.store(DX + at, scale * (dy * w - unit * tl.sum(dy * w * unit, 1)[:, None] / width), inside)
    column = tl.arange(0, WIDTH)
    tl.store(DW + tl.program_id(0).to(tl.int64) * width + column, tl.sum(dy * unit, 0), column < width)


def tiling(x):
    width = triton.next_power_of_2(x.shape[1])
    rows = max(1, 4096 // width)
    return triton.cdiv(len(x), rows), {"ROWS": rows, "WIDTH": width}


class RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, eps):
        tiles, sizes = tiling(x)
        y = torch.empty_like(x)
        with torch.cuda.device_of(x):  # Triton launches on the current device, wherever the tensors are
            forward_kernel[tiles,](x, weight, y, *x.shape, eps, **sizes)
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        return y

    @staticmethod
    def backward(ctx, dy):
        x, weight = ctx.saved_tensors
        tiles, sizes = tiling(x)
        dx, dw = torch.empty_like(x), x.new_empty(tiles, len(weight), dtype=torch.float32)
        with torch.cuda.device_of(x):
            backward_kernel[tiles,](x, weight, dy.contiguous(), dx, dw, *x.shape, ctx.eps, **sizes)
        return dx, dw.sum(0).to(weight.dtype), None


def rms_norm(input, normalized_shape, weight=None, eps=1e-5):
    width = math.prod(normalized_shape)
    weight = input.new_ones(width) if weight is None else weight.flatten().contiguous()
    return RMSNorm.apply(input.reshape(-1, width).contiguous(), weight, eps).view(input.shape)
