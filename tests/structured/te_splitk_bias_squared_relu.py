"""A split-K GEMM with TransformerEngine's bias and squared ReLU epilogue. The partial products stay in an fp32
workspace.
"""

import torch
import torch.nn.functional as F


def reference(x, weight, bias):
    return F.relu(F.linear(x, weight, bias)) ** 2


def ok(x, weight, bias):
    n, k = weight.shape
    assert x.shape[-1] == k and bias.shape == (n,) and k % 8 == 0 and n % 8 == 0
    assert x.dtype == weight.dtype == bias.dtype and weight.is_contiguous()
    rows = x.reshape(-1, k)
    span = -(-k // 256) * 64
    workspace = torch.stack([a.float() @ b.float().t() for a, b in zip(rows.split(span, 1), weight.split(span, 1))])
    h = (workspace.sum(0) + bias.float()).clamp(min=0)
    return (h * h).to(x.dtype).view(*x.shape[:-1], n)


def example():
    torch.manual_seed(0)
    return (
        torch.randn(2, 16, 512).bfloat16(),
        (torch.randn(128, 512) * 0.02).bfloat16(),
        (torch.randn(128) * 0.1).bfloat16(),
    )
