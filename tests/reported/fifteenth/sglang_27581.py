"""sgl-project/sglang#27581: when the scale of the fused x * (1 + scale) + shift is given per frame, as [B, F, 1, C],
the wrapper takes the shift to be per token and reshapes it to B * L rows. A shift that is per frame too raises.

Chosen: fp32 arithmetic inside, and an example with the per-token shift that the branch was written for.
"""

import torch

from tests.reported.comparing import outputs_agree


def _per_token(t, length):
    if t.ndim == 4:
        return t[:, :, 0].repeat_interleave(length // t.shape[1], 1)
    return t[:, None] if t.ndim == 2 else t


def reference(x, scale, shift):
    wide = torch.promote_types(x.dtype, torch.float32)
    scale, shift = (_per_token(t.to(wide), x.shape[1]) for t in (scale, shift))
    return (x.to(wide) * (1 + scale) + shift).to(x.dtype)


def _kernel(x, scale, shift, fixed):
    assert x.ndim == 3 and x.numel() > 0 and x.is_contiguous()
    assert all(t.dtype in (torch.float16, torch.bfloat16, torch.float32) for t in (x, scale, shift))
    batch, length, width = x.shape
    if scale.ndim != 4:
        assert scale.ndim <= 3 and shift.ndim <= 3
        scale, shift = (_per_token(t.float(), length).expand(x.shape) for t in (scale, shift))
        return (x.float() * (1 + scale) + shift).to(x.dtype)
    frames = scale.shape[1]
    assert scale.shape == (batch, frames, 1, width) and length % frames == 0
    assert shift.shape in (x.shape, scale.shape)
    if fixed and shift.ndim == 4:
        shift = shift.expand(batch, frames, length // frames, width)
    shift = shift.reshape(batch * length, width).float()
    scale = scale.reshape(-1, width).float()[torch.arange(batch * length) // (length // frames)]
    return (x.view(-1, width).float() * (1 + scale) + shift).to(x.dtype).view(x.shape)


def bad(x, scale, shift):
    return _kernel(x, scale, shift, fixed=False)


def ok(x, scale, shift):
    return _kernel(x, scale, shift, fixed=True)


def example():
    torch.manual_seed(0)
    return tuple(torch.randn(shape).bfloat16() for shape in ((2, 32, 128), (2, 4, 1, 128), (2, 32, 128)))


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-2)


def trigger():
    assert _right(ok, example())
    x, scale, _ = example()
    args = x, scale, torch.randn_like(scale)
    assert _right(ok, args)
    try:
        bad(*args)
    except RuntimeError:
        return
    raise AssertionError("bad did not raise")
