"""ROCm/aiter#4506: asked for transposed scales, the fused RMSNorm and FP8 group quantisation writes them into a
groups-by-rows buffer. The wrapper then views that buffer as rows-by-groups instead of transposing it, which shuffles
the scales among rows and groups.

Chosen: one input and no residual; groups of 128; E4M3 codes; the fixed twin always returns the strided form, which the
merged change puts behind a flag.
"""

import torch

GROUP, FP8, LARGEST = 128, torch.float8_e4m3fn, 448.0


def reference(x, weight, eps=1e-6, transpose_scale=False):
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    y = (x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + eps) * weight).unflatten(1, (-1, GROUP))
    scale = y.abs().amax(2).clamp(min=1e-10) / LARGEST
    codes = (y / scale[..., None]).clamp(-LARGEST, LARGEST).flatten(1).to(FP8)
    return codes, scale.T.contiguous().T if transpose_scale else scale


def _kernel(x, weight, eps, transpose_scale, fixed):
    assert x.ndim == 2 and weight.shape == x.shape[1:] and len(weight) > 0 and len(weight) % GROUP == 0 and eps > 0
    rows, groups = len(x), len(weight) // GROUP
    x = x.float()
    y = (x * torch.rsqrt(x.square().mean(1, keepdim=True) + eps) * weight.float()).reshape(rows, groups, GROUP)
    scale = y.abs().amax(2).clamp(min=1e-10) / LARGEST
    codes = (y / scale[..., None]).clamp(-LARGEST, LARGEST).flatten(1).to(FP8)
    if not transpose_scale:
        return codes, scale
    buffer = scale.T.contiguous()
    return codes, buffer.T if fixed else buffer.view(rows, groups)


def bad(x, weight, eps=1e-6, transpose_scale=False):
    return _kernel(x, weight, eps, transpose_scale, fixed=False)


def ok(x, weight, eps=1e-6, transpose_scale=False):
    return _kernel(x, weight, eps, transpose_scale, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.randn(32, 512).bfloat16(), torch.ones(512).bfloat16()


def _right(kernel, args):
    want_codes, want_scale = reference(
        *(a.double() if torch.is_tensor(a) and a.is_floating_point() else a for a in args)
    )
    codes, scale = kernel(*args)
    one_step = torch.allclose(codes.float(), want_codes.float(), rtol=0.13, atol=2**-9)
    return one_step and torch.allclose(scale.double(), want_scale, rtol=1e-5)


def trigger():
    assert _right(ok, example())
    args = torch.randn(32, 1536).bfloat16(), torch.rand(1536).bfloat16(), 1e-6, True
    assert _right(ok, args)
    assert not _right(bad, args)
