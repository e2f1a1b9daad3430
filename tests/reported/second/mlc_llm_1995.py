"""mlc-ai/mlc-llm#1995: the kernel that merges two partial attention results is built for the number of KV heads, so
the remaining query heads are never merged.

The effect is read from the kernel's source. Chosen: the op is grouped-query attention over new and cached keys,
without a mask, in (heads, tokens, dim) layout; the new keys' result is the one merged into; fp16.
"""

import torch

cell = {"dtype": "fp16", "autocast": "off"}


def _part(q, k, v):
    k, v = (t.repeat_interleave(len(q) // len(t), 0) for t in (k, v))
    s = q @ k.mT * q.shape[-1] ** -0.5
    return s.softmax(-1) @ v, s.logsumexp(-1, keepdim=True)


def reference(q, k, v, k_cache, v_cache):
    return _part(q, torch.cat([k_cache, k], 1), torch.cat([v_cache, v], 1))[0]


def example(kv_heads=2, group=4, tokens=8, cached=16, dim=32):
    shapes = [(kv_heads * group, tokens, dim)] + [(kv_heads, tokens, dim)] * 2 + [(kv_heads, cached, dim)] * 2
    return tuple(torch.randn(shape, requires_grad=True) for shape in shapes)


def _kernel(faulty, q, k, v, k_cache, v_cache):
    with torch.autocast("cpu", enabled=False):
        wide = q.float()
        new, new_lse = _part(wide, k.float(), v.float())
        old, old_lse = _part(wide, k_cache.float(), v_cache.float())
        merged = new * (new_lse - old_lse).sigmoid() + old * (old_lse - new_lse).sigmoid()
        heads = len(k) if faulty else len(q)
        return torch.cat([merged[:heads], new[heads:]]).to(q.dtype)


def bad(q, k, v, k_cache, v_cache):
    return _kernel(True, q, k, v, k_cache, v_cache)


def ok(q, k, v, k_cache, v_cache):
    return _kernel(False, q, k, v, k_cache, v_cache)


def trigger():
    torch.manual_seed(0)
    for group, wrong in (4, True), (1, False):
        args = [t.half() for t in example(group=group)]
        want = reference(*(t.double() for t in args))
        assert (ok(*args) - want).abs().max() < 2e-3
        assert ((bad(*args) - want).abs().max() > 0.1) == wrong
