"""flashinfer-ai/flashinfer#2441: the MXFP8 quantiser guards the reciprocal of a block's scale by testing the block's
maximum. For very small values the maximum is not zero but the scale underflows, so the multiplier is infinite and
denormal inputs become NaN.

Chosen: the codes and scales are returned as fp32 values; the lowest scale and denormal inputs flush to zero in the
faulty kernel; the fix takes the exact reciprocal of that scale, where the report's sets the multiplier to zero.
"""

import torch

from tests.reported.comparing import outputs_agree

TINY = torch.finfo(torch.float32).tiny


def reference(x):
    blocks = x.double().unflatten(1, (-1, 32))
    scales = (blocks.abs().amax(-1, keepdim=True) / 448).log2().ceil().clamp(min=-127).exp2()
    return (blocks / scales).to(torch.float8_e4m3fn).float().flatten(1), scales[..., 0].float()


def _kernel(x, fixed):
    assert x.ndim == 2 and x.shape[1] > 0 and x.shape[1] % 32 == 0 and x.dtype in (torch.float16, torch.bfloat16)
    assert x.isfinite().all()
    blocks = x.float().unflatten(1, (-1, 32))
    top = blocks.abs().amax(-1, keepdim=True)
    mantissa, exponent = (top / 448).clamp(min=2.0**-127).frexp()
    scales = (exponent - (mantissa == 0.5).int()).double().exp2().float()
    if fixed:
        scaled = blocks * (1 / scales)
    else:
        multiplier = torch.where(top != 0, 1 / scales.masked_fill(scales < TINY, 0), 0)
        scaled = blocks.masked_fill(blocks.abs() < TINY, 0) * multiplier
    return scaled.clamp(-448, 448).to(torch.float8_e4m3fn).float().flatten(1), scales[..., 0]


def bad(x):
    return _kernel(x, fixed=False)


def ok(x):
    return _kernel(x, fixed=True)


def example():
    torch.manual_seed(0)
    return (torch.randn(16, 128).bfloat16(),)


def trigger():
    assert outputs_agree(reference, ok, example(), 1e-6)
    args = (example()[0] * 1e-38,)
    assert bad(*args)[0].isnan().any()
    assert outputs_agree(reference, ok, args, 1e-6)
    assert not outputs_agree(reference, bad, args, 1e-6)
