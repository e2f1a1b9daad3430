"""ROCm/aiter#3737: the batched matmul of bf16 by MXFP4 splits K for up to 128 rows, and on that path returns garbage or
faults. The kernel that sums the splits is given the output's batch and row strides the wrong way round.

Chosen: the thread suspects the count of the splits, but the swapped strides, which commit 997c01f0ac mends, give
exactly the reported pattern and are what is enacted. Four splits are used when K is a multiple of 512; the activations
are not quantised; stores past the output are dropped, and what is not written is zero.
"""

import torch

from tests.reported.comparing import outputs_agree

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def _decode(packed, scales):
    values = FP4[torch.stack([packed & 15, packed >> 4], -1).flatten(-2).long()]
    return values * torch.exp2(scales.float() - 127).repeat_interleave(32, -1)


def reference(x, w, scales, transpose_bm=False):
    out = x @ _decode(w, scales).to(x.dtype).mT
    return out.transpose(0, 1).contiguous() if transpose_bm else out


def _kernel(x, w, scales, transpose_bm, fixed):
    assert x.ndim == w.ndim == 3 and x.dtype == torch.bfloat16 and w.dtype == scales.dtype == torch.uint8
    (batch, rows, depth), width = x.shape, w.shape[1]
    assert depth % 32 == 0 and w.shape == (batch, width, depth // 2) and scales.shape == (batch, width, depth // 32)
    assert x.numel() > 0 and width > 0 and (scales < 255).all()
    splits = 4 if rows <= 128 and depth % 512 == 0 else 1
    parts = zip(x.float().chunk(splits, 2), _decode(w, scales).chunk(splits, 2), strict=True)
    total = sum(a @ b.mT for a, b in parts).to(x.dtype)
    out = x.new_zeros((rows, batch, width) if transpose_bm else (batch, rows, width))
    batch_stride, row_stride = (out.stride(1), out.stride(0)) if transpose_bm else out.stride()[:2]
    if splits > 1 and not fixed:
        batch_stride, row_stride = row_stride, batch_stride
    for b in range(batch):
        at = b * batch_stride + torch.arange(rows)[:, None] * row_stride + torch.arange(width)
        out.view(-1)[at[at < out.numel()]] = total[b][at < out.numel()]
    return out


def bad(x, w, scales, transpose_bm=False):
    return _kernel(x, w, scales, transpose_bm, fixed=False)


def ok(x, w, scales, transpose_bm=False):
    return _kernel(x, w, scales, transpose_bm, fixed=True)


def _packed(*shape):
    *lead, depth = shape
    return torch.randint(256, (*lead, depth // 2)).byte(), torch.randint(122, 127, (*lead, depth // 32)).byte()


def example():
    torch.manual_seed(0)
    return torch.randn(2, 64, 256).bfloat16(), *_packed(2, 64, 256)


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-2)


def trigger():
    assert _right(ok, example())
    args = torch.randn(8, 4, 512).bfloat16(), *_packed(8, 256, 512), True
    assert _right(ok, args)
    assert not _right(bad, args)
