"""ROCm/aiter#4406: the block-scaled fp8 matmul takes the activations' scales in column order, either as a strided view
or as those bytes under a row-major shape. Its Triton route treats both as the second form, so for a strided view it
transposes twice and reads the scales out of bounds.

Chosen: the weights are not shuffled; the faulty strides are inferred from the fix; a read out of bounds gives zero.
"""

import torch

from tests.reported.comparing import outputs_agree

BLOCK = 128


def reference(x, w, x_scale, w_scale):
    if x_scale.stride(0) != 1:
        x_scale = x_scale.reshape(-1, len(x)).T
    x_scale = x_scale.repeat_interleave(BLOCK, 1)
    w_scale = w_scale.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)[: len(w)]
    return ((x.to(x_scale.dtype) * x_scale) @ (w.to(w_scale.dtype) * w_scale).T).bfloat16()


def _kernel(x, w, x_scale, w_scale, fixed):
    assert x.ndim == w.ndim == 2 and x.dtype == w.dtype == torch.float8_e4m3fn
    assert x.shape[1] == w.shape[1] and x.shape[1] % BLOCK == 0 and x.numel() > 0
    blocks = x.shape[1] // BLOCK
    assert x_scale.shape == (len(x), blocks) and w_scale.shape == (-(-len(w) // BLOCK), blocks)
    assert x_scale.dtype == w_scale.dtype == torch.float32
    assert x_scale.is_contiguous() or x_scale.T.is_contiguous()
    memory = torch.cat([x_scale.as_strided((x_scale.numel(),), (1,)), torch.zeros(1)])
    per_row, per_block = (1, len(x)) if fixed or x_scale.is_contiguous() else (x_scale.stride(1), x_scale.numel())
    out = torch.zeros(len(x), len(w))
    for i, (xb, wb) in enumerate(zip(x.float().split(BLOCK, 1), w.float().split(BLOCK, 1), strict=True)):
        scale = memory[(torch.arange(len(x)) * per_row + i * per_block).clamp(max=x_scale.numel())]
        out += xb @ wb.T * scale[:, None] * w_scale[:, i].repeat_interleave(BLOCK)[: len(w)]
    return out.bfloat16()


def bad(x, w, x_scale, w_scale):
    return _kernel(x, w, x_scale, w_scale, fixed=False)


def ok(x, w, x_scale, w_scale):
    return _kernel(x, w, x_scale, w_scale, fixed=True)


def example():
    torch.manual_seed(0)
    x, w = ((torch.rand(n, 256) / 10).to(torch.float8_e4m3fn) for n in (16, 128))
    return x, w, torch.rand(16, 2).T.contiguous().view(16, 2), torch.rand(1, 2)


def trigger():
    assert outputs_agree(reference, ok, example(), 1e-2)
    x, w, x_scale, w_scale = example()
    args = x, w, x_scale.view(2, 16).T, w_scale
    assert outputs_agree(reference, ok, args, 1e-2)
    assert not outputs_agree(reference, bad, args, 1e-2)
