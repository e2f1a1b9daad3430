"""sgl-project/sglang#30342: the fused norm and RoPE kernels of the sparse attention indexer always paired neighbouring
elements, also for models that pair element i with i + rope_dim / 2. The fix adds the NeoX pairing, as an exchange
between lanes eight apart.

Chosen: the key's kernel without the cache store, a layer norm over 128 elements of which the first 64 are rotated, and
four elements a lane. The example has the interleaved style that the kernel was written for.
Rests on the report's text alone.
"""

import torch

from tests.reported.comparing import relative_error

HEAD, ROPE, EPS = 128, 64, 1e-6


def reference(k, weight, bias, cos_sin, positions, is_neox):
    """k is [tokens, 128], and a row of cos_sin holds 32 cosines and then 32 sines."""
    y = torch.nn.functional.layer_norm(k.float(), (HEAD,), weight.float(), bias.float(), EPS)
    cos, sin = cos_sin[positions].float().chunk(2, -1)
    a, b = y[:, :ROPE].chunk(2, -1) if is_neox else (y[:, :ROPE:2], y[:, 1:ROPE:2])
    rotated = torch.stack([a * cos - b * sin, b * cos + a * sin], 1 if is_neox else 2).flatten(1)
    return torch.cat([rotated, y[:, ROPE:]], -1).to(k.dtype)


def _kernel(k, weight, bias, cos_sin, positions, is_neox, fixed):
    assert k.shape == (len(positions), HEAD) and weight.shape == bias.shape == (HEAD,) and cos_sin.shape[1] == ROPE
    centred = k.float() - k.float().mean(-1, keepdim=True)
    y = centred * (centred.square().mean(-1, keepdim=True) + EPS).rsqrt() * weight.float() + bias.float()
    element, table = torch.arange(ROPE), cos_sin[positions].float()
    if fixed and is_neox:
        partner, frequency = (element // 4 ^ 8) * 4 + element % 4, element % (ROPE // 2)
    else:
        partner, frequency = element ^ 1, element // 2
    sign = torch.where(partner > element, -1.0, 1.0)
    rotated = y[:, :ROPE] * table[:, frequency] + sign * y[:, partner] * table[:, ROPE // 2 + frequency]
    return torch.cat([rotated, y[:, ROPE:]], -1).to(k.dtype)


def bad(k, weight, bias, cos_sin, positions, is_neox):
    return _kernel(k, weight, bias, cos_sin, positions, is_neox, False)


def ok(k, weight, bias, cos_sin, positions, is_neox):
    return _kernel(k, weight, bias, cos_sin, positions, is_neox, True)


def example():
    torch.manual_seed(0)
    angle = torch.arange(256.0)[:, None] * 10000 ** (-torch.arange(0, ROPE, 2) / ROPE)
    cos_sin = torch.cat([angle.cos(), angle.sin()], -1)
    k = torch.randn(16, HEAD).bfloat16()
    return k, torch.randn(HEAD), torch.randn(HEAD), cos_sin, torch.randint(256, (16,)), False


def trigger():
    neox = (*example()[:-1], True)
    for args in (example(), neox):
        assert relative_error(ok(*args), reference(*args)) < 0.01
    assert relative_error(bad(*neox), reference(*neox)) > 0.05
