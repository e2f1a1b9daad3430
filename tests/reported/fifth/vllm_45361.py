"""vllm-project/vllm#45361: the int8 KV cache with one scale per token and head clamps the scaled values and leaves
the conversion to the store, which truncates toward zero where it should round to nearest.

Chosen: keys only (values take the same path); a floor of 1e-6 on the scale; ties round to even.
"""

import torch

in_place = ["cache", "scales"]


def reference(key, cache, scales, slots):
    key, slots = key[slots >= 0], slots[slots >= 0]
    page, row = slots // cache.shape[1], slots % cache.shape[1]
    scale = (key.abs().amax(-1) / 127).clamp_min(1e-6)
    cache[page, row] = (key / scale[..., None]).round().clamp(-128, 127).to(cache.dtype)
    scales[page, row] = scale.to(scales.dtype)
    return cache, scales


def _store(key, cache, scales, slots, fixed):
    pages, page_size, heads, size = cache.shape
    assert key.dtype in (torch.float16, torch.bfloat16, torch.float32)
    assert cache.dtype == torch.int8 and scales.dtype == torch.float32
    assert key.shape == (len(slots), heads, size) and scales.shape == cache.shape[:3] and size > 0
    live = slots >= 0  # a negative slot marks a padding token
    slots, x = slots[live].long(), key[live].float()
    assert (slots < pages * page_size).all() and len(slots.unique()) == len(slots)
    scale = (x.abs().amax(-1) / 127).clamp_min(1e-6)
    x = x / scale[..., None]
    if fixed:
        x = x.round()
    cache[slots // page_size, slots % page_size] = x.clamp(-128, 127).to(torch.int8)
    scales[slots // page_size, slots % page_size] = scale
    return cache, scales


def bad(key, cache, scales, slots):
    return _store(key, cache, scales, slots, False)


def ok(key, cache, scales, slots):
    return _store(key, cache, scales, slots, True)


def example():
    key = torch.randn(20, 4, 64, dtype=torch.bfloat16)
    return key, torch.zeros(8, 16, 4, 64, dtype=torch.int8), torch.ones(8, 16, 4), torch.randperm(128)[:20]


def trigger():
    torch.manual_seed(0)
    key, cache, scales, slots = example()
    want, want_scales = reference(key.double(), cache.clone(), scales.double(), slots)
    got, got_scales = ok(key, cache.clone(), scales.clone(), slots)
    assert torch.allclose(got_scales.double(), want_scales)
    # An exact tie may fall either way between fp32 and fp64.
    assert (got.int() - want.int()).abs().max() <= 1 and (got != want).sum() < 0.005 * key.numel()
    got, _ = bad(key, cache.clone(), scales.clone(), slots)
    assert (got != want).sum() > 0.4 * key.numel()
