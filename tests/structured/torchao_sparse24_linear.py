"""torchao's semi-structured sparse linear: a weight already pruned to 2:4 is compressed to values and metadata, which
select the activations.
"""

import torch
import torch.nn.functional as F


def reference(x, weight, bias):
    return F.linear(x, weight, bias)


def ok(x, weight, bias):
    n, k = weight.shape
    assert x.dim() == 2 and x.shape[1] == k and bias.shape == (n,) and n % 16 == 0 and k % 32 == 0
    assert x.dtype == weight.dtype == bias.dtype and x.dtype in (torch.float16, torch.bfloat16)
    assert weight.is_contiguous()
    groups = weight.view(n, k // 4, 4)
    meta = (groups == 0).to(torch.int8).argsort(dim=-1, stable=True)[..., :2].sort(-1).values
    values = groups.gather(-1, meta).flatten(1)
    cols = (meta + 4 * torch.arange(k // 4, device=x.device)[:, None]).flatten(1)
    acc = torch.zeros(x.shape[0], n, dtype=torch.float32, device=x.device)
    for s in range(0, k // 2, 16):
        acc += (x[:, cols[:, s : s + 16]].float() * values[:, s : s + 16].float()).sum(-1)
    return (acc + bias.float()).to(x.dtype)


def example():
    torch.manual_seed(0)
    w = torch.randn(64, 32, 4) * 0.1
    w.scatter_(-1, w.abs().argsort(-1)[..., :2], 0.0)
    return torch.randn(32, 128).half(), w.view(64, 128).half(), torch.randn(64).half()
