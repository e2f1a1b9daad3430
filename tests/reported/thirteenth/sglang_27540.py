"""sgl-project/sglang#27540: according to the report, the fused RMSNorm sums its squares in the input's dtype. In bf16 a
few massive channels swallow the contributions of the others, and the error grows through Gemma 4's deep layers.

Chosen: the cause is taken as the author states it, although the pull request was closed unmerged; 256 threads each add
up a strided share of the row, then halve their way to one sum; the rest is fp32.
"""

import torch
from torch.nn.functional import pad

from tests.reported.comparing import outputs_agree

THREADS = 256


def reference(x, weight, eps=1e-6):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps) * weight).to(x.dtype)


def _kernel(x, weight, eps, fixed):
    assert x.dtype == weight.dtype and x.dtype in (torch.float16, torch.bfloat16, torch.float32)
    assert x.ndim == 2 and weight.shape == x.shape[1:] and len(weight) > 0 and eps > 0
    acc = torch.zeros(len(x), THREADS, dtype=torch.float32 if fixed else x.dtype)
    for part in pad(x, (0, -len(weight) % THREADS)).to(acc.dtype).split(THREADS, 1):
        acc = acc + part * part
    while acc.shape[1] > 1:
        acc = torch.add(*acc.chunk(2, 1))
    return (x.float() * torch.rsqrt(acc.float() / len(weight) + eps) * weight.float()).to(x.dtype)


def bad(x, weight, eps=1e-6):
    return _kernel(x, weight, eps, fixed=False)


def ok(x, weight, eps=1e-6):
    return _kernel(x, weight, eps, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.randn(19, 1024).half(), torch.randn(1024).half()


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 4e-3, atol=1e-6)


def trigger():
    assert _right(ok, example())
    x = torch.randn(32, 5376)
    x[:, 443] = 400 + 100 * torch.rand(32)
    args = x.bfloat16(), torch.randn(5376).bfloat16()
    assert _right(ok, args)
    assert not _right(bad, args)
