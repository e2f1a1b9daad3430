"""ROCm/aiter#4195: the fused QK norm, RoPE and FP8 cache kernel puts no floor under a group's largest magnitude, so a
group of zeros gets a power-of-two scale of zero and is multiplied by its reciprocal.

Chosen: the fault and the floor are as the fix shows them; only the quantisation step, in groups of 64 and to e4m3fn;
the result is returned as a reader of the cache would decode it.
"""

import torch

from tests.reported.comparing import outputs_agree

GROUP = 64
FP8_MAX = 448.0
FLOOR = 1e-8


def reference(x):
    groups = x.to(torch.promote_types(x.dtype, torch.float32)).unflatten(-1, (-1, GROUP))
    scale = (groups.abs().amax(-1, keepdim=True).clamp(min=FLOOR) / FP8_MAX).log2().ceil().exp2()
    return ((groups / scale).to(torch.float8_e4m3fn).to(groups.dtype) * scale).flatten(-2)


def _kernel(x, fixed):
    assert x.dtype in (torch.bfloat16, torch.float16) and x.shape[-1] % GROUP == 0 and x.isfinite().all()
    groups = x.float().unflatten(-1, (-1, GROUP))
    largest = groups.abs().amax(-1, keepdim=True).clamp(min=FLOOR if fixed else 0.0)
    bits = (largest / FP8_MAX).view(torch.int32)
    scale = ((bits + 0x7FFFFF) & 0x7F800000).view(torch.float32)  # rounded up to a power of two
    codes = (groups * scale.reciprocal()).to(torch.float8_e4m3fn)
    return (codes.float() * scale).flatten(-2)


def bad(x):
    return _kernel(x, fixed=False)


def ok(x):
    return _kernel(x, fixed=True)


def example():
    torch.manual_seed(0)
    return (torch.randn(16, 448).bfloat16(),)


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-6)


def trigger():
    assert _right(ok, example())
    (x,) = example()
    x[-1] = 0  # a padding token
    assert _right(ok, (x,))
    assert not _right(bad, (x,))
