"""unslothai/unsloth#7189: with adapters merged or switched off, the helper that collects a layer's parameters returns
before it attaches the fp8 block size. The kernel falls back to blocks of 128: it refuses the scales, or applies them to
the wrong weights if their grid happens to have the expected shape.

Chosen: the helper and the linear layer as one function, with square blocks and unquantised activations.
"""

import torch

from tests.reported.comparing import outputs_agree, raises


def reference(x, weight, scale, block, lora_a, lora_b, adapters_off):
    wide = torch.promote_types(x.dtype, torch.float32)
    rows, cols = weight.shape
    full = weight.to(wide) * scale.to(wide).repeat_interleave(block, 0).repeat_interleave(block, 1)[:rows, :cols]
    if not adapters_off:
        full = full + lora_b.to(wide) @ lora_a.to(wide)
    return (x.to(wide) @ full.T).to(x.dtype)


def _kernel(x, weight, scale, block, lora_a, lora_b, adapters_off, fixed):
    assert weight.ndim == 2 and weight.numel() > 0 and weight.dtype == torch.float8_e4m3fn
    assert x.dtype == lora_a.dtype == lora_b.dtype and x.dtype in (torch.float16, torch.bfloat16)
    rows, cols = weight.shape
    assert x.ndim >= 1 and x.shape[-1] == cols and scale.dtype == torch.float32 and block > 0
    assert lora_a.ndim == 2 and lora_a.shape[1] == cols and lora_b.shape == (rows, len(lora_a))
    if adapters_off and not fixed:
        block = 128
    if scale.numel() == 1 and not fixed and adapters_off:
        block = max(rows, cols)  # a lone scale is taken for a per-tensor one
    if scale.shape != (-(-rows // block), -(-cols // block)):
        raise ValueError(f"scales of shape {tuple(scale.shape)} do not fit blocks of {block}")
    row_scale, out = scale[torch.arange(rows) // block], 0
    for j, (xs, ws) in enumerate(zip(x.float().split(block, -1), weight.float().split(block, 1), strict=True)):
        out = out + xs @ ws.T * row_scale[:, j]
    if not adapters_off:
        out = out + x.float() @ lora_a.float().T @ lora_b.float().T
    return out.to(x.dtype)


def _layer(size, block, adapters_off):
    weight = torch.randn(size, size).to(torch.float8_e4m3fn)
    scale = 0.02 + 0.1 * torch.rand(size // block, size // block)
    lora_a, lora_b = (0.1 * torch.randn(2, 8, size)).bfloat16()
    return torch.randn(4, size).bfloat16(), weight, scale, block, lora_a, lora_b.T.contiguous(), adapters_off


def bad(x, weight, scale, block, lora_a, lora_b, adapters_off):
    return _kernel(x, weight, scale, block, lora_a, lora_b, adapters_off, fixed=False)


def ok(x, weight, scale, block, lora_a, lora_b, adapters_off):
    return _kernel(x, weight, scale, block, lora_a, lora_b, adapters_off, fixed=True)


def example():
    torch.manual_seed(0)
    return _layer(256, 128, False)


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-2, atol=1e-3)


def trigger():
    assert _right(ok, example())
    args = _layer(192, 96, True)
    assert _right(ok, args)
    assert not _right(bad, args)
    args = _layer(256, 64, True)
    assert _right(ok, args)
    assert raises(bad, args)
