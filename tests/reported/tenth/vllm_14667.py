"""vllm-project/vllm#14667: the CPU rotary embedding counts the tokens as the query's elements over its last dimension,
not from the positions. When the heads have a dimension of their own, as in MLA, each head counts as a token and the
kernel runs off the end of the positions.

Chosen: NeoX pairing; fp32; positions past the end read as zero and writes past the key are dropped, where the report
has a segfault; the fixed kernel also takes the number of heads from the count of tokens.
"""

import torch
import torch.nn.functional as F

from tests.reported.comparing import outputs_agree

kwargs = {"head_size": 64}
in_place = ("query", "key")


def reference(positions, query, key, cache, head_size=64):
    cos, sin = cache[positions.flatten(), None].chunk(2, -1)
    for x in (query, key):
        heads = x.reshape(positions.numel(), -1, head_size)
        a, b = heads[..., : cache.shape[1]].chunk(2, -1)
        x.copy_(torch.cat([a * cos - b * sin, b * cos + a * sin, heads[..., cache.shape[1] :]], -1).view(x.shape))
    return query, key


def _kernel(positions, query, key, cache, head_size, fixed):
    assert cache.ndim == 2 and cache.shape[1] % 2 == 0 and 0 < cache.shape[1] <= head_size
    assert positions.numel() and ((positions >= 0) & (positions < len(cache))).all()
    for x in (query, key):
        assert x.ndim > positions.ndim and x.shape[: positions.ndim] == positions.shape
        assert x.numel() and x.shape[-1] % head_size == 0
    tokens, half = positions.numel() if fixed else query.numel() // query.shape[-1], cache.shape[1] // 2
    angles = cache[F.pad(positions.flatten(), (0, tokens - positions.numel())), None].float()
    for x in (query, key):
        rows = tokens if fixed else x.numel() // x.shape[-1]
        heads, count = x.float().reshape(rows, -1, head_size).clone(), min(rows, tokens)
        a, b = heads[:count, :, :half], heads[:count, :, half : 2 * half]
        cos, sin = angles[:count].chunk(2, -1)
        heads[:count, :, : 2 * half] = torch.cat([a * cos - b * sin, a * sin + b * cos], -1)
        x.copy_(heads.view(x.shape))
    return query, key


def bad(positions, query, key, cache, head_size=64):
    return _kernel(positions, query, key, cache, head_size, fixed=False)


def ok(positions, query, key, cache, head_size=64):
    return _kernel(positions, query, key, cache, head_size, fixed=True)


def example():
    torch.manual_seed(0)
    angles = torch.arange(128)[:, None] * 10000 ** (-torch.arange(32) / 32)
    cache = torch.cat([angles.cos(), angles.sin()], -1)
    return torch.randint(128, (11,)), torch.randn(11, 4 * 64), torch.randn(11, 2 * 64), cache


def _mla():
    positions, _, _, cache = example()
    return positions, torch.randn(11, 4, 64), torch.randn(11, 1, 64), cache


def trigger():
    assert outputs_agree(reference, ok, example(), 1e-5)
    assert outputs_agree(reference, ok, _mla(), 1e-5)
    assert not outputs_agree(reference, bad, _mla(), 1e-5)
