"""flashinfer-ai/flashinfer#3497: the NVFP4 quantiser reads the global scale's bytes as fp32 whatever its dtype, and the
check of that dtype was commented out. A scale worked out from a bf16 input is bf16, and corrupts every block's scale.

Chosen: the codes and block scales are returned as fp32 values, neither packed nor swizzled; the two bytes after a
16-bit scale are zero.
"""

import torch

from tests.reported.comparing import outputs_agree


def _e2m1(x):
    step = torch.where(x.abs() < 2, 0.5, torch.where(x.abs() < 4, 1.0, 2.0))
    return ((x / step).round() * step).clamp(-6, 6)


def reference(x, global_scale):
    blocks, global_scale = x.float().unflatten(1, (-1, 16)), global_scale.float()
    scales = (blocks.abs().amax(-1, keepdim=True) / 6 * global_scale).clamp(max=448).to(torch.float8_e4m3fn).float()
    return _e2m1(blocks * torch.where(scales == 0, 0, global_scale / scales)).flatten(1), scales[..., 0]


def _kernel(x, global_scale, fixed):
    assert x.ndim == 2 and x.shape[1] > 0 and x.shape[1] % 16 == 0 and x.dtype in (torch.float16, torch.bfloat16)
    assert global_scale.numel() == 1 and global_scale.item() > 0
    if fixed:
        global_scale = global_scale.float()
    raw = torch.tensor([global_scale.item(), 0], dtype=global_scale.dtype)
    factor = raw.view(torch.float32)[0]
    blocks = x.float().reshape(-1, 16)
    scales = (blocks.abs().amax(1) / 6 * factor).clamp(max=448).to(torch.float8_e4m3fn).float()
    codes = _e2m1(blocks * (factor / scales).masked_fill(scales == 0, 0)[:, None])
    return codes.view(x.shape), scales.view(len(x), x.shape[1] // 16)


def bad(x, global_scale):
    return _kernel(x, global_scale, fixed=False)


def ok(x, global_scale):
    return _kernel(x, global_scale, fixed=True)


def example():
    torch.manual_seed(0)
    x = torch.randn(16, 64).bfloat16()
    return x, (448 * 6 / x.float().abs().max()).reshape(1)


def trigger():
    assert outputs_agree(reference, ok, example(), 1e-6)
    x, _ = example()
    args = x, (448 * 6 / x.abs().max()).reshape(1)
    assert outputs_agree(reference, ok, args, 1e-6)
    assert not outputs_agree(reference, bad, args, 1e-6)
