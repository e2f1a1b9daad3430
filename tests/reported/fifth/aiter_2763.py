"""ROCm/aiter#2763: per-token quantisation of the KV cache multiplies each head by the reciprocal of its scale. A head
of zeros has a scale of zero, and 0 * inf puts NaN in the fp8 cache.

Chosen: the quantisation of one tensor without the scatter into pages; e4m3fn; the stored scale is floored too, so
that tiny heads still dequantise correctly.
"""

import torch

FP8 = torch.float8_e4m3fn
LARGEST = torch.finfo(FP8).max
FLOOR = 1e-12


def reference(key):
    scale = (key.abs().amax(-1) / LARGEST).clamp_min(FLOOR)
    return (key / scale[..., None]).clamp(-LARGEST, LARGEST).to(FP8), scale


def _quantise(key, fixed):
    assert key.dtype in (torch.float16, torch.bfloat16, torch.float32) and key.ndim == 3
    size = key.shape[-1]
    assert 0 < size <= 512, "a wave of 64 lanes holds eight values each"
    x = key.float()
    lanes = torch.nn.functional.pad(x, (0, 512 - size)).unflatten(-1, (8, 64))
    scale = lanes.abs().amax(-2).amax(-1) / LARGEST
    if fixed:
        scale = scale.clamp_min(FLOOR)
    return (x * (1 / scale)[..., None]).clamp(-LARGEST, LARGEST).to(FP8), scale


def bad(key):
    return _quantise(key, False)


def ok(key):
    return _quantise(key, True)


def example():
    return (torch.randn(32, 8, 128, dtype=torch.bfloat16),)


def trigger():
    def right(kernel, key):
        (codes, scale), (want, want_scale) = kernel(key), reference(key.double())
        codes, want = codes.double(), want.double()
        # An exact tie may fall on either neighbour.
        near = torch.allclose(codes, want, rtol=0.125, atol=2**-9) and (codes != want).double().mean() < 0.01
        return near and torch.allclose(scale.double(), want_scale, atol=0)

    torch.manual_seed(0)
    (key,) = example()
    assert right(ok, key)
    key[5] = 0
    assert right(ok, key) and bad(key)[0].float().isnan().any()
