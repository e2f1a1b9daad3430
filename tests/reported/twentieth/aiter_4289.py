"""ROCm/aiter#4289: SageAttention quantises V to FP8 with one scale per batch, head and channel. A channel that is zero
over the whole sequence has a zero scale, and the kernels divided zero by it. The fix divides by 1 there.

Chosen: the bshd layout and E4M3; only the quantiser, which returns the values and the scales. Rests on the report's
text alone.
"""

import torch

from tests.reported.comparing import relative_error

FP8 = torch.float8_e4m3fn


def reference(v):
    scale = v.float().abs().amax(1) / 448
    return (v.float() / torch.where(scale == 0, 1, scale)[:, None]).clamp(-448, 448).to(FP8), scale


def _kernel(v, fixed):
    assert v.dim() == 4
    tiles = v.float().split(64, 1)
    scale = torch.stack([tile.abs().amax(1) for tile in tiles]).amax(0) / 448
    divisor = (scale.masked_fill(scale == 0, 1) if fixed else scale)[:, None]
    return torch.cat([tile / divisor for tile in tiles], 1).clamp(-448, 448).to(FP8), scale


def bad(v):
    return _kernel(v, False)


def ok(v):
    return _kernel(v, True)


def example():
    torch.manual_seed(0)
    return (torch.randn(2, 128, 4, 64).bfloat16(),)


def trigger():
    (v,) = example()
    assert relative_error(ok(v), reference(v)) == 0
    v[0, :, 1, 5] = 0
    assert relative_error(ok(v), reference(v)) == 0
    assert bad(v)[0].float().isnan().any()
