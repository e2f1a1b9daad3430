"""PolyNorm: a weighted sum of the RMSNorms of the input's cube, its square and itself."""

import torch


def reference(input, weight, bias):
    wide = input.to(torch.promote_types(input.dtype, torch.float32))
    norms = (power * torch.rsqrt(power.square().mean(-1, keepdim=True) + 1e-6) for power in (wide**3, wide**2, wide))
    return (sum(share * norm for share, norm in zip(weight, norms, strict=True)) + bias).to(input.dtype)


def example(rows=4, width=40):
    tensors = torch.randn(rows, width), torch.tensor([0.3, -0.5, 0.8]), torch.tensor(0.7)
    return tuple(each.requires_grad_() for each in tensors)
