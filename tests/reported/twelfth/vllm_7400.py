"""vllm-project/vllm#7400: the AWQ matmul has tiles 128 and 64 columns wide, but its last loop always stores the four
fragments per warp of the wide one. With the narrow tile, taken when the outputs are no multiple of 128, each warp
writes two fragments that it never computed over its neighbour's columns.

Chosen: no split over K; warps advance together, so the surplus stores land last; the unset fragments hold zeros; stores
past the end of the output are dropped.
"""

import torch

from tests.reported.comparing import outputs_agree


def _unpack(words):
    return (words[..., None] >> 4 * torch.tensor([0, 4, 1, 5, 2, 6, 3, 7]) & 15).flatten(-2)


def reference(x, qweight, scales, qzeros):
    group = len(qweight) // len(scales)
    return x @ ((_unpack(qweight) - _unpack(qzeros).repeat_interleave(group, 0)) * scales.repeat_interleave(group, 0))


def _kernel(x, qweight, scales, qzeros, fixed):
    assert x.ndim == scales.ndim == 2 and x.dtype == scales.dtype == torch.float16 and scales.numel() > 0
    (rows, depth), (groups, width) = x.shape, scales.shape
    assert qweight.dtype == qzeros.dtype == torch.int32 and width % 64 == 0 and depth % (32 * groups) == 0
    assert qweight.shape == (depth, width // 8) and qzeros.shape == (groups, width // 8) and x.numel() > 0
    levels = _unpack(qweight).view(groups, -1, width) - _unpack(qzeros)[:, None]
    acc = x.float() @ (levels * scales[:, None].float()).flatten(0, 1)
    tile = 128 if width % 128 == 0 else 64
    fragments = torch.zeros(rows * width // (tile // 2), 4, 16)
    fragments[:, : tile // 32] = acc.view(-1, tile // 32, 16)
    starts = torch.arange(len(fragments))[:, None] * (tile // 2)
    out = x.new_zeros(rows * width + 32)
    for step in range(tile // 32 if fixed else 4):
        out[starts + step * 16 + torch.arange(16)] = fragments[:, step].half()
    return out[: rows * width].view(rows, width)


def bad(x, qweight, scales, qzeros):
    return _kernel(x, qweight, scales, qzeros, fixed=False)


def ok(x, qweight, scales, qzeros):
    return _kernel(x, qweight, scales, qzeros, fixed=True)


def _inputs(rows, depth, width, group):
    qweight, qzeros = (torch.randint(-(2**31), 2**31, (n, width // 8)).int() for n in (depth, depth // group))
    return torch.randn(rows, depth).half(), qweight, (torch.rand(depth // group, width) / 50).half(), qzeros


def example():
    torch.manual_seed(0)
    return _inputs(8, 256, 128, 64)


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 2e-3)


def trigger():
    assert _right(ok, example())
    args = _inputs(8, 256, 192, 64)
    assert _right(ok, args)
    assert not _right(bad, args)
