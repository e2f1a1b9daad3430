"""sgl-project/sglang#28307: the FP8 output projection of DeepSeek-V4 quantised its activations with an exact scale and
only then rounded that scale up to a power of two for the GEMM, which inflated each group by up to a factor of two. The
fix rounds the scale first and quantises with the rounded one.

Chosen: activations of (tokens, groups, width); weights in FP8 with one scale for each 128 by 128 block; a bfloat16
result. Rests on the report's text alone.
"""

import torch

from tests.reported.comparing import relative_error

GROUP, FP8_MAX = 128, 448.0


def reference(x, weight, weight_scale):
    groups = x.float().unflatten(-1, (-1, GROUP))
    scale = (groups.abs().amax(-1, keepdim=True).clamp_min(1e-10) / FP8_MAX).log2().ceil().exp2()
    rounded = (groups / scale).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn).float() * scale
    full = weight_scale.repeat_interleave(GROUP, 1).repeat_interleave(GROUP, 2)[:, : weight.shape[1]]
    return torch.einsum("tgd,grd->tgr", rounded.flatten(-2), weight.float() * full).bfloat16()


def _kernel(x, weight, weight_scale, fixed):
    assert x.dim() == 3 and x.shape[2] % GROUP == 0 and (x.shape[1], x.shape[2]) == (weight.shape[0], weight.shape[2])
    row_scale = weight_scale[:, torch.arange(weight.shape[1]) // GROUP]
    acc = torch.zeros(*x.shape[:2], weight.shape[1])
    for i, (a, b) in enumerate(zip(x.float().split(GROUP, 2), weight.float().split(GROUP, 2))):
        exact = a.abs().amax(-1, keepdim=True).clamp_min(1e-10) / FP8_MAX
        power = exact.log2().ceil().exp2()
        codes = (a / (power if fixed else exact)).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn)
        acc = acc + torch.einsum("tgd,grd->tgr", codes.float(), b) * power * row_scale[..., i]
    return acc.bfloat16()


def bad(x, weight, weight_scale):
    return _kernel(x, weight, weight_scale, False)


def ok(x, weight, weight_scale):
    return _kernel(x, weight, weight_scale, True)


def example():
    torch.manual_seed(0)
    weight = (torch.randn(2, 128, 256) * 64).to(torch.float8_e4m3fn)
    return torch.randn(8, 2, 256).bfloat16(), weight, torch.randint(-11, -8, (2, 1, 2)).float().exp2()


def trigger():
    args = example()  # any group whose exact scale is no power of two shows it
    assert relative_error(ok(*args), reference(*args)) < 1e-2
    assert relative_error(bad(*args), reference(*args)) > 0.2
