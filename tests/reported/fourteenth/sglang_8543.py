"""sgl-project/sglang#8543: the per-token fp8 quantiser moved 16 elements at a time and refused other widths, such as
the 1368 that a model gets under eight-way tensor parallelism. The fix adds vectors of 8.

Chosen: codes and scales are returned; the kernel divides by the scale; a row of zeros gives zeros.
"""

import torch

from tests.reported.comparing import outputs_agree, raises

FP8, FP8_MAX = torch.float8_e4m3fn, 448.0


def reference(x):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    scale = (wide.abs().amax(1, keepdim=True) / FP8_MAX).float()
    return torch.where(scale > 0, wide / scale, 0).clamp(-FP8_MAX, FP8_MAX).float().to(FP8), scale


def _kernel(x, fixed):
    assert x.ndim == 2 and x.shape[1] > 0 and x.is_contiguous()
    assert x.dtype in (torch.float16, torch.bfloat16, torch.float32)
    rows, hidden = x.shape
    vector = 8 if fixed and hidden % 16 else 16
    if hidden % vector:
        raise RuntimeError(f"{hidden} columns do not split into vectors of {vector}")
    packs = x.float().reshape(rows, hidden // vector, vector)
    scale = packs.abs().amax(2).amax(1, keepdim=True) / FP8_MAX
    codes = torch.where(scale[..., None] > 0, packs / scale[..., None], 0).clamp(-FP8_MAX, FP8_MAX)
    return codes.reshape(rows, hidden).to(FP8), scale


def bad(x):
    return _kernel(x, fixed=False)


def ok(x):
    return _kernel(x, fixed=True)


def example():
    torch.manual_seed(0)
    return (torch.rand(32, 512).half(),)


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-6, atol=0)


def trigger():
    assert _right(ok, example())
    args = (torch.randn(32, 1368).half(),)
    assert _right(ok, args)
    assert raises(bad, args)
