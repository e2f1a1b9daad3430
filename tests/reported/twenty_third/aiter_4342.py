"""ROCm/aiter#4342: the kernel that fuses RoPE with the write to the MLA cache returned at once for a token whose slot
is negative. With decode context parallelism that marks a token cached by another rank, whose query is still needed and
was never written. The fix, when asked to, computes every query and guards only the cache write.

Chosen: the fix's option is always on, the NeoX style, no quantisation, and unwritten memory is zero.
"""

import torch

from tests.reported.comparing import relative_error

in_place = ("cache",)


def reference(q_nope, q_pe, kv_c, k_pe, cache, slots, positions, cos, sin):
    """Returns the queries, [tokens, heads, 576], and writes the keys of slots from zero up to cache, [slots, 576]."""
    positions = positions.clamp(0, len(cos) - 1)
    c, s = cos[positions, None].float().repeat(1, 1, 2), sin[positions, None].float().repeat(1, 1, 2)

    def rope(x):
        return (x.float() * c + torch.cat([-x[..., 32:], x[..., :32]], -1).float() * s).to(x.dtype)

    cache[slots[slots >= 0]] = torch.cat([kv_c, rope(k_pe[:, None])[:, 0]], -1)[slots >= 0]
    return torch.cat([q_nope, rope(q_pe)], -1)


def _rotate(x, cos, sin):
    a, b = x.float().chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)


def _kernel(q_nope, q_pe, kv_c, k_pe, cache, slots, positions, cos, sin, fixed):
    tokens, heads, rank = q_nope.shape
    assert rank == 512 and q_pe.shape == (tokens, heads, 64) and cache.shape[1] == 576
    assert kv_c.shape == (tokens, 512) and k_pe.shape == (tokens, 64) and slots.shape == positions.shape == (tokens,)
    out = q_nope.new_zeros(tokens, heads, 576)
    running = torch.arange(tokens) if fixed else (slots >= 0).nonzero()[:, 0]
    place = positions[running].clamp(0, len(cos) - 1) if fixed else positions[running]
    c, s, slot = cos[place].float(), sin[place].float(), slots[running]
    out[running] = torch.cat([q_nope[running], _rotate(q_pe[running], c[:, None], s[:, None])], -1)
    cache[slot[slot >= 0]] = torch.cat([kv_c[running], _rotate(k_pe[running], c, s)], -1)[slot >= 0]
    return out


def bad(q_nope, q_pe, kv_c, k_pe, cache, slots, positions, cos, sin):
    return _kernel(q_nope, q_pe, kv_c, k_pe, cache, slots, positions, cos, sin, False)


def ok(q_nope, q_pe, kv_c, k_pe, cache, slots, positions, cos, sin):
    return _kernel(q_nope, q_pe, kv_c, k_pe, cache, slots, positions, cos, sin, True)


def example():
    torch.manual_seed(0)
    data = [torch.randn(shape).bfloat16() for shape in ((8, 4, 512), (8, 4, 64), (8, 512), (8, 64), (32, 576))]
    angle = torch.arange(128.0)[:, None] * 10000 ** (-torch.arange(32) / 32)
    return *data, torch.randperm(32)[:8], torch.randint(128, (8,)), angle.cos().bfloat16(), angle.sin().bfloat16()


def _run(fn, elsewhere):
    args = example()
    args[5][:elsewhere] = -1
    return fn(*args), args[4]


def trigger():
    for elsewhere in (0, 4):
        assert relative_error(_run(ok, elsewhere), _run(reference, elsewhere)) < 0.01
    assert relative_error(_run(bad, 4), _run(reference, 4)) > 0.1
