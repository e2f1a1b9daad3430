"""sgl-project/sglang#30900: on every ROCm device, the fp8 quantization of token groups takes 224 for the largest code.
That suits e4m3fnuz, but gfx95x has e4m3fn, which reaches 448: the scales come out doubled and half the range is unused.

Chosen: the device is a gfx95x; bf16 input; row-major fp32 scales.
"""

import torch

from tests.reported.comparing import outputs_agree

kwargs = {"group": 128}


def reference(x, group=128, eps=1e-10):
    groups = x.to(torch.promote_types(x.dtype, torch.float32)).unflatten(-1, (-1, group))
    scale = groups.abs().amax(-1).clamp(min=eps) / 448
    return (groups / scale[..., None]).clamp(-448, 448).flatten(-2).to(torch.float8_e4m3fn), scale


def _kernel(x, group, eps, fixed):
    assert x.is_contiguous() and x.numel() and group > 0 and x.shape[-1] % group == 0 and eps > 0
    top = torch.finfo(torch.float8_e4m3fn).max if fixed else 224.0
    groups = x.float().view(-1, group)
    scale = groups.abs().amax(-1, keepdim=True).clamp(min=eps) / top
    codes = (groups / scale).clamp(-top, top)
    return codes.to(torch.float8_e4m3fn).view(x.shape), scale.view(*x.shape[:-1], -1)


def bad(x, group=128, eps=1e-10):
    return _kernel(x, group, eps, fixed=False)


def ok(x, group=128, eps=1e-10):
    return _kernel(x, group, eps, fixed=True)


def example():
    torch.manual_seed(0)
    return (torch.randn(8, 256).bfloat16(),)


def trigger():
    assert outputs_agree(reference, ok, example(), 0.125)  # A tie may go to either code.
    torch.testing.assert_close(ok(*example())[1], reference(*example())[1])
    x = torch.randn(1, 128).bfloat16()
    x[0, 0] = 448
    assert outputs_agree(reference, ok, (x,), 1e-5) and ok(x)[1] == 1
    assert not outputs_agree(reference, bad, (x,), 1e-5) and bad(x)[1] == 2
