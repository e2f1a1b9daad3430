"""unslothai/unsloth#4348 (item B15): the FP8 linear layer sends block-quantised weights to a routine that has no bias
argument, and does not add the bias afterwards. Weights scaled per row keep theirs.

Chosen: this one of the change's several faults, blocks of 128 by 128, and activations that are not quantised. The
example has no bias, like most projections in language models.
"""

import torch

from tests.reported.comparing import outputs_agree

BLOCK = 128


def reference(x, weight, scale, bias=None):
    wide, (n, k) = torch.promote_types(x.dtype, torch.float32), weight.shape
    if scale.shape != (n, 1):
        scale = scale.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)[:n, :k]
    y = x.to(wide) @ (weight.to(wide) * scale.to(wide)).T
    return (y if bias is None else y + bias.to(wide)).to(x.dtype)


def _kernel(x, weight, scale, bias, fixed):
    assert weight.ndim == 2 and weight.dtype == torch.float8_e4m3fn and weight.numel() > 0
    assert x.ndim >= 1 and x.dtype in (torch.float16, torch.bfloat16, torch.float32)
    n, k = weight.shape
    assert x.shape[-1] == k and (bias is None or bias.shape == (n,))
    if scale.shape == (n, 1):
        y = x.float() @ weight.float().T * scale[:, 0].float()
    else:
        assert scale.shape == (-(-n // BLOCK), -(-k // BLOCK))
        factors = scale.float()[torch.arange(n) // BLOCK].unbind(1)
        parts = zip(x.float().split(BLOCK, -1), weight.float().split(BLOCK, 1), factors, strict=True)
        y = sum(a @ w.T * factor for a, w, factor in parts)
        if not fixed:
            return y.to(x.dtype)
    return (y if bias is None else y + bias.float()).to(x.dtype)


def bad(x, weight, scale, bias=None):
    return _kernel(x, weight, scale, bias, fixed=False)


def ok(x, weight, scale, bias=None):
    return _kernel(x, weight, scale, bias, fixed=True)


def example():
    torch.manual_seed(0)
    weight = (100 * torch.randn(256, 256)).clamp(-448, 448).to(torch.float8_e4m3fn)
    return torch.randn(2, 8, 256).bfloat16(), weight, (1 + torch.rand(2, 2)) / 2000


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 2e-2)


def trigger():
    assert _right(ok, example())
    args = *example(), torch.randn(256).bfloat16()
    assert _right(ok, args)
    assert not _right(bad, args)
