"""ROCm/aiter#3992: the software MXFP4 conversion compares with >= at every midpoint, so a tie rounds away from zero
instead of to the even mantissa.

Chosen: the round-down scale mode and no shuffling; the result is the dequantised tensor in place of packed bytes.
"""

import torch

from tests.reported.comparing import output_error

GRID = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def reference(x):
    groups = x.to(torch.promote_types(x.dtype, torch.float32)).unflatten(-1, (-1, 32))
    exponent = torch.frexp(groups.abs().amax(-1, keepdim=True)).exponent - 3
    scale = torch.exp2(exponent.clamp(-127, 127).to(groups.dtype))
    y = groups / scale
    step = torch.where(y.abs() < 2, 0.5, torch.where(y.abs() < 4, 1.0, 2.0))
    return (((y / step).round() * step).clamp(-6, 6) * scale).flatten(-2).to(x.dtype)


def _kernel(x, fixed):
    assert x.shape[-1] % 32 == 0 and x.dtype != torch.float64
    assert x.isfinite().all(), "E2M1 has no infinity or NaN"
    groups = x.float().unflatten(-1, (-1, 32))
    biased = (groups.abs().amax(-1, keepdim=True).view(torch.int32) >> 23) - 2
    scale = torch.exp2(biased.clamp(min=0).float() - 127)
    size = groups.abs() / scale
    code = torch.zeros(size.shape, dtype=torch.long)
    for upper in range(1, 8):
        midpoint = (GRID[upper - 1] + GRID[upper]) / 2
        code += size > midpoint if fixed and upper % 2 else size >= midpoint
    return (torch.tensor(GRID)[code].copysign(groups) * scale).flatten(-2).to(x.dtype)


def bad(x):
    return _kernel(x, fixed=False)


def ok(x):
    return _kernel(x, fixed=True)


def example():
    torch.manual_seed(0)
    return (torch.randn(32, 128).bfloat16(),)


def trigger():
    assert output_error(reference, ok, example()) == 0
    ties = torch.tensor([[0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, 6.0] * 4]).bfloat16()
    assert output_error(reference, ok, (ties,)) == 0
    assert output_error(reference, bad, (ties,)) > 0.1
