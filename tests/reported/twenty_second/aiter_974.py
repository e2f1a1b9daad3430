"""ROCm/aiter#974: the Triton MXFP4 quantiser rounded by adding one below the last kept bit, so a value halfway between
two codes went away from zero, among normal and subnormal codes alike. The hardware instruction and torchao round ties
to even.

Chosen: bf16 input; the rule for a block's scale, which is the same in all three functions; arithmetic in place of the
bit shifts. I saw part of the faulty conversion, as #2247 quotes it from a second copy.
"""

import torch


def reference(x):
    """Returns two E2M1 codes a byte, the first in the low half, and an E8M0 scale for each 32 values."""
    blocks = x.double().unflatten(1, (-1, 32))
    amax = blocks.abs().amax(-1, keepdim=True)
    mantissa, exponent = torch.frexp(amax)
    exponent = (exponent - 3 + (mantissa >= 0.875).int()).masked_fill(amax == 0, -127).clamp(-127, 127)
    scaled = blocks.abs() / 2.0 ** exponent.double()
    even_first = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])
    grid = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[even_first]
    codes = (even_first[(scaled[..., None] - grid).abs().argmin(-1)] + 8 * blocks.signbit()).flatten(1)
    return (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8), (exponent[..., 0] + 127).to(torch.uint8)


def _kernel(x, fixed):
    assert x.dim() == 2 and x.shape[1] % 32 == 0 and x.isfinite().all()
    blocks = x.float().unflatten(1, (-1, 32))
    bits = blocks.abs().amax(-1, keepdim=True).view(torch.int32)
    scale = (((bits + (1 << 21)) >> 23) - 2).clamp(min=0)
    scaled = blocks.abs() * ((254 - scale) << 23).view(torch.float32)
    binade = (scaled >= 2).int() + (scaled >= 4).int()
    steps = scaled * 2 / (1 << binade)
    steps = steps.round() if fixed else steps.floor() + (steps.frac() >= 0.5)
    codes = ((steps.int() + 2 * binade).clamp(max=7) | (blocks.signbit().int() << 3)).flatten(1)
    return (codes[:, ::2] | (codes[:, 1::2] << 4)).to(torch.uint8), scale[..., 0].to(torch.uint8)


def bad(x):
    return _kernel(x, False)


def ok(x):
    return _kernel(x, True)


def example():
    torch.manual_seed(0)
    return (torch.randn(8, 128).bfloat16(),)


def trigger():
    ties = torch.tensor([[4, 0.25, -1.25, 2.5, 5, 0.75, 1.75, -3.5] * 4]).bfloat16()
    for x in (*example(), ties):
        assert all(torch.equal(got, want) for got, want in zip(ok(x), reference(x), strict=True))
    assert not torch.equal(bad(ties)[0], reference(ties)[0])
