"""RMSNorm with a scale and a shift for each sample, as in a diffusion transformer."""

import torch


def reference(input, weight, scale, shift):
    wide = input.to(torch.promote_types(input.dtype, torch.float32))
    unit = (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)).to(input.dtype)
    return unit * weight * (1 + scale[:, None]) + shift[:, None]


def example(rows=2, width=40):
    tensors = torch.randn(rows, 2, width), 1 + 0.5 * torch.randn(width), *(torch.randn(rows, width) for _ in range(2))
    return tuple(each.requires_grad_() for each in tensors)
