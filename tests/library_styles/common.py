"""Tiling and accumulation helpers that the kernels share."""

import torch
import torch.nn.functional as F

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
INF = float("inf")


def randn(*shape, dtype=FP32, std=1.0, grad=False):
    return (torch.randn(shape) * std).to(dtype).requires_grad_(grad)


def acc_dtype(x):
    return torch.promote_types(x.dtype, FP32)


def wide(x):
    """Load into the accumulator's type. The result may be `x` itself."""
    return x.to(acc_dtype(x))


def full(like, shape, value=0.0):
    """A fresh accumulator for values of `like`."""
    return like.new_full(tuple(shape), value, dtype=acc_dtype(like))


def cdiv(a, b):
    return -(-a // b)


def is_power_of_two(n):
    return n > 0 and n & (n - 1) == 0


def tiles(stop, size, start=0):
    return [slice(i, min(i + size, stop)) for i in range(start, stop, size)]


def indices(tile, like):
    return torch.arange(tile.start, tile.stop, device=like.device)


def pad_to(x, dim, multiple):
    """Append zeros along `dim` up to a multiple of the block."""
    return F.pad(x, [0, 0] * (x.ndim - 1 - dim % x.ndim) + [0, -x.shape[dim] % multiple])


def safe_max(top):
    """A row that has seen only -inf is shifted by zero."""
    return torch.where(top == -INF, 0.0, top)


def inverse_rms(x, eps):
    """1 / sqrt(mean(x²) + eps) of each row, scaled so that the squares cannot overflow or all vanish."""
    unit = x.detach().abs().amax(-1, keepdim=True).clamp(min=max(eps**0.5, 1e-30))
    return torch.rsqrt((x / unit).square().mean(-1, keepdim=True) + eps / unit / unit) / unit


def softmax_stats(logits, block=2048):
    """Each row's maximum and its sum of exp(x - maximum), in one pass over column tiles."""
    top = full(logits, (*logits.shape[:-1], 1), -INF)
    total = torch.zeros_like(top)
    for cols in tiles(logits.shape[-1], block):
        x = wide(logits[..., cols])
        new_top = torch.maximum(top, x.detach().amax(-1, keepdim=True))
        shift = safe_max(new_top)
        total = total * (top - shift).exp() + (x - shift).exp().sum(-1, keepdim=True)
        top = new_top
    return top, total


def gemm(a, b, block=128):
    """`a @ b` over tiles of the inner dimension, left in the accumulator's type."""
    acc = full(a, (*a.shape[:-1], b.shape[-1]))
    for inner in tiles(a.shape[-1], block):
        acc = acc + wide(a[..., inner]) @ wide(b[..., inner, :])
    return acc


def check_offsets(offsets, total):
    assert offsets.ndim == 1
    assert offsets[0] == 0, "offsets start at zero"
    assert offsets[-1] == total, "offsets end at the number of rows"
    assert (offsets.diff() >= 0).all(), "offsets never decrease"
