"""ml-explore/mlx#1340: the RoPE kernel for a single time step moves from head to head by the stride of the time axis.
That axis has length one, so after a transpose the array still counts as contiguous while this stride is larger than
a head, and heads are skipped.

Chosen: the output is a copy that keeps the strides of a contiguous input, standing for the donated buffer; accesses
past its end are dropped; the whole head is rotated.
"""

import torch

from tests.reported.comparing import outputs_agree


def reference(x, offset=0, base=10000.0):
    half, wide = x.shape[-1] // 2, torch.promote_types(x.dtype, torch.float32)
    position = torch.arange(offset, offset + x.shape[-2], dtype=wide)
    angle = position[:, None] * base ** (-torch.arange(half, dtype=wide) / half)
    c, s = angle.cos().to(x.dtype), angle.sin().to(x.dtype)
    a, b = x.chunk(2, -1)
    return torch.cat([a * c - b * s, a * s + b * c], -1)


def _kernel(x, offset, base, fixed):
    assert x.ndim >= 3 and x.shape[-1] % 2 == 0
    length, dim = x.shape[-2:]
    half, out = dim // 2, x.flatten().clone()
    single = length == 1 and x.is_contiguous()
    stride = x.stride(-2) if single and not fixed else dim
    row = torch.arange(x.numel() // dim)
    row = row[row * stride + dim <= len(out)][:, None]
    at = row * stride + torch.arange(half)
    angle = (offset + row % length).float() * base ** (-torch.arange(half) / half)
    a, b = out[at].float(), out[at + half].float()
    out[at] = (a * angle.cos() - b * angle.sin()).to(x.dtype)
    out[at + half] = (a * angle.sin() + b * angle.cos()).to(x.dtype)
    return out.view(x.shape)


def bad(x, offset=0, base=10000.0):
    return _kernel(x, offset, base, fixed=False)


def ok(x, offset=0, base=10000.0):
    return _kernel(x, offset, base, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.randn(2, 4, 16, 64), 3


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-4, atol=1e-5)


def trigger():
    assert _right(ok, example())
    args = (torch.rand(1, 1, 4, 8).transpose(1, 2), 3)
    assert _right(ok, args)
    assert not _right(bad, args)
