"""unslothai/unsloth#1867: LayerNorm loads a row into a power-of-two block and centres the padding lanes too, so each of
them adds the squared mean to the variance.

Chosen: the fault is as the fix shows it; autograd supplies the backward.
"""

import torch
import torch.nn.functional as F


def reference(x, weight, bias, eps=1e-5):
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps)


def _kernel(x, weight, bias, eps, fixed):
    cols = x.shape[-1]
    assert weight.shape == bias.shape == (cols,) and 0 < cols <= 65536
    block = 1 << (cols - 1).bit_length()
    lanes = F.pad(x.float(), (0, block - cols))
    centred = lanes - lanes.sum(-1, keepdim=True) / cols
    if fixed:
        centred = centred.where(torch.arange(block) < cols, 0)
    rstd = (centred.square().sum(-1, keepdim=True) / cols + eps).rsqrt()
    return (centred[..., :cols] * rstd * weight.float() + bias.float()).to(x.dtype)


def bad(x, weight, bias, eps=1e-5):
    return _kernel(x, weight, bias, eps, fixed=False)


def ok(x, weight, bias, eps=1e-5):
    return _kernel(x, weight, bias, eps, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.randn(2, 16, 1024).half().requires_grad_(), torch.rand(1024).half(), torch.rand(1024).half()


def _right(kernel, args):
    wide = [a.detach().double().requires_grad_(a.requires_grad) if a.is_floating_point() else a for a in args]
    got, want = kernel(*args), reference(*wide)
    upstream = torch.randn_like(got)
    got = (got, *torch.autograd.grad(got, [a for a in args if a.requires_grad], upstream))
    want = (want, *torch.autograd.grad(want, [a for a in wide if a.requires_grad], upstream.double()))
    return all(torch.allclose(a.double(), b, rtol=2e-3, atol=2e-3) for a, b in zip(got, want))


def trigger():
    assert _right(ok, example())
    args = ((torch.randn(4, 768) + 1).half().requires_grad_(), torch.rand(768).half(), torch.rand(768).half())
    assert _right(ok, args)
    assert not _right(bad, args)
