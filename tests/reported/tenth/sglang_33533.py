"""sgl-project/sglang#33533: with scales that are powers of two, the fp8 quantization of token groups narrows its
multiplier to the input's type. In fp16 that overflows for a group whose largest magnitude is under about 0.007, and
every code of the group saturates.

Chosen: only this fault of the report's two; the scales are returned as fp32 rather than as packed exponents.
"""

import torch

from tests.reported.comparing import outputs_agree

kwargs = {"group": 128}


def reference(x, group=128):
    groups = x.to(torch.promote_types(x.dtype, torch.float32)).unflatten(-1, (-1, group))
    scale = (groups.abs().amax(-1).clamp(min=1e-10) / 448).log2().ceil().exp2()
    return (groups / scale[..., None]).flatten(-2).to(torch.float8_e4m3fn), scale


def _kernel(x, group, fixed):
    assert x.dtype in (torch.float16, torch.bfloat16) and x.is_contiguous() and x.numel()
    assert group in (16, 32, 64, 128, 256) and x.shape[-1] % group == 0
    assert x.isfinite().all(), "an exponent cannot stand for an infinite scale"
    groups = x.view(-1, group)
    fraction, exponent = (groups.abs().amax(-1, keepdim=True).float().clamp(min=1e-10) / 448).frexp()
    scale = (exponent - (fraction == 0.5).float()).exp2()
    wide = torch.float32 if fixed else x.dtype
    codes = (groups.to(wide) * scale.reciprocal().to(wide)).float().fmin(torch.tensor(448.0)).clamp(min=-448)
    return codes.to(torch.float8_e4m3fn).view(x.shape), scale.view(*x.shape[:-1], -1)


def bad(x, group=128):
    return _kernel(x, group, fixed=False)


def ok(x, group=128):
    return _kernel(x, group, fixed=True)


def example():
    torch.manual_seed(0)
    return (torch.randn(8, 256).half(),)


def trigger():
    assert outputs_agree(reference, ok, example(), 1e-6)
    args = ((1e-3 * torch.randn(8, 256)).half(),)
    assert outputs_agree(reference, ok, args, 1e-6)
    assert not outputs_agree(reference, bad, args, 1e-6)
