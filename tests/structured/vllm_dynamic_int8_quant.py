"""vLLM's dynamic per-token symmetric int8 quantisation, which returns the codes and one fp32 scale per row."""

import torch


def reference(x):
    scale = (x.float().abs().amax(-1, keepdim=True) / 127).clamp(min=1e-30)
    return (x.float() / scale).round().clamp(-128, 127).to(torch.int8), scale


def ok(x):
    assert x.dim() == 2 and x.is_contiguous() and x.is_floating_point()
    absmax = torch.zeros(x.shape[0], 1, dtype=torch.float32, device=x.device)
    for tile in x.split(256, 1):
        absmax = torch.maximum(absmax, tile.float().abs().amax(1, keepdim=True))
    scale = (absmax / 127).clamp(min=1e-30)
    codes = [(tile.float() / scale).round().clamp(-128, 127).to(torch.int8) for tile in x.split(256, 1)]
    return torch.cat(codes, 1), scale


def example():
    torch.manual_seed(0)
    return ((torch.rand(16, 1024) * 1000 - 300).bfloat16(),)
