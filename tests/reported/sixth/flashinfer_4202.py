"""flashinfer-ai/flashinfer#4202: rmsnorm_quant clamps to +-448, the range of e4m3, whatever the output dtype, so
e5m2 output loses everything between 448 and 57344.

Chosen: the CUDA kernel; the output is returned, with its dtype as an argument; the example uses e4m3, the only
format that upstream tested before the fix.
"""

import torch

kwargs = {"quant_dtype": torch.float8_e4m3fn}


def reference(x, weight, scale, quant_dtype=torch.float8_e4m3fn, eps=1e-6):
    y = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight / scale
    limit = torch.finfo(quant_dtype).max
    return y.clamp(-limit, limit).to(quant_dtype)


def _kernel(x, weight, scale, quant_dtype, eps, fixed):
    assert quant_dtype in (torch.float8_e4m3fn, torch.float8_e5m2) and scale > 0
    assert x.dim() == 2 and weight.shape == x.shape[1:]
    row = x.to(torch.promote_types(x.dtype, torch.float32))
    inverse_rms = ((row * row).sum(1, keepdim=True) / x.shape[1] + eps).rsqrt()
    y = row * inverse_rms * weight * (1 / scale)
    limit = torch.finfo(quant_dtype).max if fixed else 448.0
    return y.clamp(-limit, limit).to(quant_dtype)


def bad(x, weight, scale, quant_dtype=torch.float8_e4m3fn, eps=1e-6):
    return _kernel(x, weight, scale, quant_dtype, eps, False)


def ok(x, weight, scale, quant_dtype=torch.float8_e4m3fn, eps=1e-6):
    return _kernel(x, weight, scale, quant_dtype, eps, True)


def example():
    return torch.randn(16, 1024, dtype=torch.float16), torch.randn(1024, dtype=torch.float16), 1.0


def _matches(fn, x, weight, scale, quant_dtype):
    got, want = fn(x, weight, scale, quant_dtype), reference(x.double(), weight.double(), scale, quant_dtype)
    return (got.double() != want.double()).sum() <= 2  # a value on a rounding boundary may go either way


def trigger():
    torch.manual_seed(0)
    x, weight, scale = example()
    assert _matches(ok, x, weight, scale, **kwargs)
    assert _matches(ok, x, weight, 0.01, torch.float8_e5m2)
    assert not _matches(bad, x, weight, 0.01, torch.float8_e5m2)
