"""flashinfer-ai/flashinfer#4167: the packed cast to e4m3 at the end of the quantizing LayerNorm passes through bf16.
That rounds the scaled value a second time, and some values land on the neighbouring code.

Chosen: the packed path serves every even width. The rounding to bf16 before the scale is part of the op, so the
reference has it too, as the library's does.
"""

import torch
import torch.nn.functional as F


def reference(x, gamma, beta, scale, eps=1e-6):
    y = F.layer_norm(x.to(gamma.dtype), x.shape[-1:], gamma, beta, eps)
    return (y.bfloat16().to(gamma.dtype) / scale).clamp(-448, 448).to(torch.float8_e4m3fn)


def _kernel(x, gamma, beta, scale, eps, fixed):
    assert x.ndim == 2 and x.dtype == torch.bfloat16 and x.is_contiguous() and x.shape[1] > 0 and eps > 0
    assert gamma.shape == beta.shape == x.shape[1:] and gamma.dtype == beta.dtype == scale.dtype == torch.float32
    assert scale.shape == (1,) and scale > 0
    centred = x.float() - x.float().mean(-1, keepdim=True)
    y = centred * (centred.square().mean(-1, keepdim=True) + eps).rsqrt() * gamma + beta
    y = (y.bfloat16().float() / scale).clamp(-448, 448)
    if not fixed and x.shape[1] % 2 == 0:
        y = y.bfloat16()
    return y.to(torch.float8_e4m3fn)


def bad(x, gamma, beta, scale, eps=1e-6):
    return _kernel(x, gamma, beta, scale, eps, fixed=False)


def ok(x, gamma, beta, scale, eps=1e-6):
    return _kernel(x, gamma, beta, scale, eps, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.randn(8, 256).bfloat16(), torch.randn(256), torch.randn(256), torch.tensor([0.1])


def _share_of_wrong_codes(kernel, args):
    return (kernel(*args).float() != reference(*args).float()).float().mean()


def trigger():
    assert _share_of_wrong_codes(ok, example()) < 1e-3
    args = torch.randn(19, 1024).bfloat16(), torch.randn(1024), torch.randn(1024), torch.tensor([0.01])
    assert _share_of_wrong_codes(ok, args) < 1e-3
    assert _share_of_wrong_codes(bad, args) > 1e-2
