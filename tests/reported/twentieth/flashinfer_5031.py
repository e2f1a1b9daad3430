"""flashinfer-ai/flashinfer#5031: the fast-math path of per-token NVFP4 quantisation took the reciprocal of the token's
scale unguarded. For an all-zero row it was infinite, and the activations became NaN.

Chosen: the E2M1 values and the E4M3 block scales are returned unpacked, as float32; the reciprocal is exact; the NaN
lands in the block scales, since E2M1 has none; the fixed twin encodes a zero row with a factor of 0.
"""

import torch

from tests.reported.comparing import relative_error

LEVELS = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def reference(x):
    blocks = x.float().unflatten(-1, (-1, 16))
    token_scale = x.float().abs().amax(-1) / (448 * 6)
    encode = torch.where(token_scale > 0, 1 / token_scale, 0)[:, None]
    block_scale = (blocks.abs().amax(-1) / 6 * encode).clamp(max=448).to(torch.float8_e4m3fn).float()
    scaled = blocks * torch.where(block_scale > 0, encode / block_scale, 0)[..., None]
    even_first = LEVELS[[0, 2, 4, 6, 1, 3, 5, 7]]
    nearest = even_first[(scaled.abs()[..., None] - even_first).abs().argmin(-1)]
    return (nearest * scaled.sign()).flatten(1), block_scale, token_scale


def _e2m1(x):
    step = torch.where(x.abs() < 2, 0.5, torch.where(x.abs() < 4, 1.0, 2.0))
    return ((x / step).round() * step).clamp(-6, 6).nan_to_num(0)


def _kernel(x, fixed):
    assert x.dim() == 2 and x.shape[1] % 16 == 0 and x.dtype in (torch.float16, torch.bfloat16)
    blocks = x.float().unflatten(1, (-1, 16))
    block_max = blocks.abs().amax(-1)
    token_scale = block_max.amax(-1) / (448 * 6)
    encode = token_scale.reciprocal()[:, None]
    if fixed:
        encode = encode.masked_fill(token_scale[:, None] == 0, 0)
    block_scale = (block_max / 6 * encode).clamp(max=448).to(torch.float8_e4m3fn).float()
    factor = torch.where(block_scale != 0, encode / block_scale, 0)
    return _e2m1(blocks * factor[..., None]).flatten(1), block_scale, token_scale


def bad(x):
    return _kernel(x, False)


def ok(x):
    return _kernel(x, True)


def example():
    torch.manual_seed(0)
    return (torch.randn(16, 256).bfloat16(),)


def trigger():
    (x,) = example()
    assert relative_error(ok(x), reference(x)) == 0
    x[3] = 0
    assert relative_error(ok(x), reference(x)) == 0
    assert bad(x)[1].isnan().any()
