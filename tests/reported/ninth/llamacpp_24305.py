"""ggml-org/llama.cpp#24305: the allocator may give the backward of RMSNorm the upstream gradient's buffer for its
result. The CPU kernel first copies x into the result and adds the gradient afterwards, by which time the gradient has
been overwritten.

Chosen: the destination is an argument, and may be either input; fp32 only, as in the report.
"""

import torch

from tests.reported.comparing import outputs_agree

in_place = ("dx",)


def reference(dz, x, dx, eps=1e-6):
    rstd = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)
    unit = x * rstd
    return dx.copy_(rstd * (dz - unit * (dz * unit).mean(-1, keepdim=True)))


def _kernel(dz, x, dx, eps, fixed):
    assert dz.shape == x.shape == dx.shape and x.shape[-1] > 0 and eps > 0
    assert dz.dtype == x.dtype == dx.dtype == torch.float32
    square = x.square().mean(-1, keepdim=True) + eps
    pull = -(x * dz).mean(-1, keepdim=True) / square
    if fixed:
        return dx.copy_((x * pull + dz) * square.rsqrt())
    return dx.copy_(x).mul_(pull).add_(dz).mul_(square.rsqrt())


def bad(dz, x, dx, eps=1e-6):
    return _kernel(dz, x, dx, eps, fixed=False)


def ok(dz, x, dx, eps=1e-6):
    return _kernel(dz, x, dx, eps, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.randn(8, 64), torch.randn(8, 64), torch.zeros(8, 64)


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-4)


def trigger():
    assert _right(ok, example())
    dz, x, _ = example()
    first, second = dz.clone(), dz.clone()
    assert _right(ok, (first, x, first))
    assert not _right(bad, (second, x, second))
