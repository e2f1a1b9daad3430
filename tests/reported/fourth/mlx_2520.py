"""ml-explore/mlx#2520: the implicit-GEMM convolution for few channels counts filter taps in a 16-bit integer when it
loads the input. Past 32767 taps the count wraps, and the remaining taps read the wrong pixels or none.

Chosen: stride 1, no dilation or groups, 64 taps a step. Tensors are channels-last, as in MLX.
"""

import torch
import torch.nn.functional as F

kwargs = {"padding": 1}


def reference(x, weight, padding=0):
    return F.conv2d(x.permute(0, 3, 1, 2), weight.permute(0, 3, 1, 2), padding=padding).permute(0, 2, 3, 1)


def _kernel(x, weight, padding, fixed):
    _, height, width, channels = x.shape
    _, kh, kw, _ = weight.shape
    assert channels <= 4, "the loader for few channels"
    assert padding >= 0 and kh <= height + 2 * padding and kw <= width + 2 * padding
    top = torch.arange(height + 2 * padding - kh + 1)[:, None, None] - padding
    left = torch.arange(width + 2 * padding - kw + 1)[:, None] - padding
    filters = weight.flatten(1, 2).float()
    acc = torch.zeros(len(x), len(top), len(left), len(weight))
    for taps in torch.arange(kh * kw).split(64):
        counter = taps if fixed else taps.to(torch.int16).long()
        row, col = top + counter.div(kw, rounding_mode="trunc"), left + counter.fmod(kw)
        inside = (row >= 0) & (row < height) & (col >= 0) & (col < width)
        tile = torch.where(inside[..., None], x[:, row.clamp(0, height - 1), col.clamp(0, width - 1)], 0)
        acc += tile.flatten(3).float() @ filters[:, taps].flatten(1).T
    return acc.to(x.dtype)


def bad(x, weight, padding=0):
    return _kernel(x, weight, padding, fixed=False)


def ok(x, weight, padding=0):
    return _kernel(x, weight, padding, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.randn(2, 16, 16, 3), torch.randn(16, 3, 3, 3)


def _error(fn, args):
    want = reference(*(a.double() if torch.is_tensor(a) and a.is_floating_point() else a for a in args), **kwargs)
    return ((fn(*args, **kwargs) - want).abs().max() / want.abs().max()).item()


def trigger():
    assert _error(ok, example()) < 1e-5
    assert _error(bad, example()) < 1e-5
    args = torch.randn(1, 181, 181, 1), torch.randn(1, 182, 182, 1)
    assert _error(ok, args) < 1e-5
    assert _error(bad, args) > 1e-2
