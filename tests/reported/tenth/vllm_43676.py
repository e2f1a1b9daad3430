"""vllm-project/vllm#43676: the fused QK-norm and rotary embedding on ROCm is never told the rotary width, and takes the
head size for it. With a partial rotation it turns the whole head, with cosines and sines read past the end of the
table's row.

Chosen: NeoX pairing; bf16; the write to the KV cache is left out; a read past a row runs into the next, and zeros
follow the table.
"""

import torch
import torch.nn.functional as F

from tests.reported.comparing import outputs_agree


def reference(q, k, q_weight, k_weight, cache, positions, eps=1e-6):
    cos, sin = cache[positions, None].chunk(2, -1)
    out = []
    for x, weight in ((q, q_weight), (k, k_weight)):
        x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps) * weight
        a, b = x[..., : cache.shape[1]].chunk(2, -1)
        out.append(torch.cat([a * cos - b * sin, b * cos + a * sin, x[..., cache.shape[1] :]], -1))
    return tuple(out)


def _kernel(q, k, q_weight, k_weight, cache, positions, eps, fixed):
    assert q.ndim == k.ndim == 3 and positions.shape == q.shape[:1] == k.shape[:1] and eps > 0
    size = q.shape[2]
    assert k.shape[2] == size and size % 2 == 0 and q_weight.shape == k_weight.shape == (size,)
    assert cache.ndim == 2 and cache.shape[1] % 2 == 0 and 0 < cache.shape[1] <= size
    assert ((positions >= 0) & (positions < len(cache))).all()
    width = cache.shape[1] if fixed else size
    memory = F.pad(cache.float().flatten(), (0, size))
    cos, sin = memory[positions[:, None, None] * cache.shape[1] + torch.arange(width)].chunk(2, -1)

    def apply(x, weight):
        y = x.float() * (x.float().square().mean(-1, keepdim=True) + eps).rsqrt() * weight.float()
        a, b, rest = y.split([width // 2, width // 2, size - width], -1)
        return torch.cat([a * cos - b * sin, a * sin + b * cos, rest], -1).to(x.dtype)

    return apply(q, q_weight), apply(k, k_weight)


def bad(q, k, q_weight, k_weight, cache, positions, eps=1e-6):
    return _kernel(q, k, q_weight, k_weight, cache, positions, eps, fixed=False)


def ok(q, k, q_weight, k_weight, cache, positions, eps=1e-6):
    return _kernel(q, k, q_weight, k_weight, cache, positions, eps, fixed=True)


def _inputs(size, width):
    angles = torch.arange(64)[:, None] * 10000 ** (-torch.arange(0, width, 2) / width)
    tensors = torch.randn(8, 4, size), torch.randn(8, 2, size), 1 + 0.1 * torch.randn(size), 1 + 0.1 * torch.randn(size)
    return *(a.bfloat16() for a in (*tensors, torch.cat([angles.cos(), angles.sin()], -1))), torch.arange(8)


def example():
    torch.manual_seed(0)
    return _inputs(64, 64)


def trigger():
    assert outputs_agree(reference, ok, example(), 1e-2)
    args = _inputs(128, 64)
    assert outputs_agree(reference, ok, args, 1e-2)
    assert not outputs_agree(reference, bad, args, 1e-2)
