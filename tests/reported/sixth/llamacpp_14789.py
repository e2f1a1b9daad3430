"""ggml-org/llama.cpp#14789: im2col splits the thread index into (kx, ky, ox) with the kernel's width where its
height belongs. With KH > 1 and KW != KH, some taps are never written and others land in the wrong column.

Chosen: im2col is followed by the matmul of conv_2d; columns are fp32 and come from torch.empty, with slack for
stray stores; one stride and padding for both axes, and no dilation.
"""

import torch
import torch.nn.functional as F


def reference(x, weight, stride=1, padding=1):
    return F.conv2d(x, weight, stride=stride, padding=padding)


def _kernel(x, weight, stride, padding, fixed):
    (batch, channels, height, width), (kh, kw) = x.shape, weight.shape[2:]
    oh, ow = (height + 2 * padding - kh) // stride + 1, (width + 2 * padding - kw) // stride + 1
    assert weight.shape[1] == channels and stride > 0 and padding >= 0 and oh > 0 and ow > 0
    acc, patch, reach = torch.promote_types(x.dtype, torch.float32), channels * kh * kw, max(kh, kw)
    source = F.pad(x.to(acc), (padding, padding + reach, padding, padding + reach))
    columns = source.new_empty(batch * oh * ow * patch + reach * reach)
    per_kx = kh if fixed else (kw if kh > 1 else 1)
    for tap in range(kh * kw):
        kx, ky = divmod(tap, per_kx)
        target = columns.as_strided(
            (batch, channels, oh, ow), (oh * ow * patch, kh * kw, ow * patch, patch), ky * kw + kx
        )
        target.copy_(source[:, :, ky::stride, kx::stride][:, :, :oh, :ow])
    out = columns[: batch * oh * ow * patch].view(batch, oh, ow, patch) @ weight.flatten(1).to(acc).T
    return out.permute(0, 3, 1, 2).contiguous().to(x.dtype)


def bad(x, weight, stride=1, padding=1):
    return _kernel(x, weight, stride, padding, False)


def ok(x, weight, stride=1, padding=1):
    return _kernel(x, weight, stride, padding, True)


def example():
    return torch.randn(2, 3, 10, 10), torch.randn(8, 3, 3, 3)


def trigger():
    torch.manual_seed(0)
    oblong = torch.randn(1, 4, 5, 5), torch.randn(8, 4, 4, 3)
    for fn, (x, weight), right in ((ok, example(), True), (ok, oblong, True), (bad, oblong, False)):
        assert torch.allclose(fn(x, weight).double(), reference(x.double(), weight.double()), atol=1e-4) == right
