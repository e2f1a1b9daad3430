"""sgl-project/sglang#35744: the fused Q/K RMSNorm, RoPE and gate split of Qwen3.5 loads one position per token. Given
multimodal positions of shape [3, T] it sees the time row only, so the pairs that belong to height and width turn by the
wrong angle.

Chosen: the interleaved layout alone, in which rotary pair i follows axis i mod 3. The example has text positions.
"""

import torch


def _norm(x, weight, eps):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * (1 + weight.to(x.dtype))


def _turn(x, cos, sin):
    half = cos.shape[-1]
    a, b, cos, sin = x[..., :half], x[..., half : 2 * half], cos[:, None], sin[:, None]
    return torch.cat([a * cos - b * sin, b * cos + a * sin, x[..., 2 * half :]], -1)


def reference(q_gate, k, q_weight, k_weight, cos_sin, positions, eps):
    wide, dim, half = torch.promote_types(k.dtype, torch.float32), len(q_weight), cos_sin.shape[1] // 2
    q, gate = q_gate.unflatten(1, (-1, 2, dim)).unbind(2)
    axis, (cos, sin) = torch.arange(half) % 3, cos_sin.to(wide)[positions.expand(3, -1)].chunk(2, -1)
    cos, sin = (torch.where(axis == 0, t[0], torch.where(axis == 1, t[1], t[2])) for t in (cos, sin))
    q = _turn(_norm(q.to(wide), q_weight, eps), cos, sin)
    keys = _turn(_norm(k.unflatten(1, (-1, dim)).to(wide), k_weight, eps), cos, sin)
    return q.flatten(1).to(k.dtype), keys.flatten(1).to(k.dtype), gate.flatten(1)


def _kernel(q_gate, k, q_weight, k_weight, cos_sin, positions, eps, fixed):
    assert q_gate.ndim == k.ndim == cos_sin.ndim == 2 and len(q_gate) == len(k) and k.numel() > 0
    assert q_gate.dtype == k.dtype and k.dtype in (torch.float16, torch.bfloat16, torch.float32)
    tokens, dim, half = len(k), len(q_weight), cos_sin.shape[1] // 2
    assert q_weight.shape == k_weight.shape == (dim,) and q_gate.shape[1] % (2 * dim) == 0 and k.shape[1] % dim == 0
    assert cos_sin.shape[1] == 2 * half <= dim and positions.shape in ((tokens,), (3, tokens))
    assert positions.min() >= 0 and positions.max() < len(cos_sin)
    pair, rows = torch.arange(half), positions.reshape(-1, tokens)
    at = rows[pair % len(rows) if fixed else torch.zeros_like(pair)].T
    cos, sin = cos_sin[at, pair].float(), cos_sin[at, pair + half].float()
    heads = q_gate.reshape(tokens, -1, 2 * dim)

    def prepare(x, weight):
        return _turn(_norm(x.float(), weight, eps).to(k.dtype).float(), cos, sin).flatten(1).to(k.dtype)

    gate = heads[..., dim:].flatten(1).clone()
    return prepare(heads[..., :dim], q_weight), prepare(k.reshape(tokens, -1, dim), k_weight), gate


def bad(q_gate, k, q_weight, k_weight, cos_sin, positions, eps):
    return _kernel(q_gate, k, q_weight, k_weight, cos_sin, positions, eps, fixed=False)


def ok(q_gate, k, q_weight, k_weight, cos_sin, positions, eps):
    return _kernel(q_gate, k, q_weight, k_weight, cos_sin, positions, eps, fixed=True)


def example():
    torch.manual_seed(0)
    angles = torch.arange(128)[:, None] * 1e4 ** (-torch.arange(32) / 32)
    q_gate, k = torch.randn(16, 4 * 2 * 256).bfloat16(), torch.randn(16, 2 * 256).bfloat16()
    q_weight, k_weight = ((torch.randn(256) / 10).bfloat16() for _ in range(2))
    return q_gate, k, q_weight, k_weight, torch.cat([angles.cos(), angles.sin()], 1), torch.arange(16), 1e-6


def _right(kernel, args):
    want = reference(*(a.double() if torch.is_tensor(a) and a.is_floating_point() else a for a in args))
    pairs = zip(kernel(*args), want, strict=True)
    return all(a.shape == b.shape and torch.allclose(a.double(), b.double(), rtol=2e-2, atol=4e-2) for a, b in pairs)


def trigger():
    assert _right(ok, example())
    patch = torch.arange(16)
    args = *example()[:5], 5 + torch.stack([0 * patch, patch // 4, patch % 4]), 1e-6
    assert _right(ok, args)
    assert not _right(bad, args)
