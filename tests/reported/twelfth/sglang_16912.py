"""sgl-project/sglang#16912: the op that stores keys and values in the cache accepts int32 and int64 slots, but picks
the wrong instance of its kernel, so int32 slots are read as int64 and two neighbours make one wild address.

Chosen: the int64 instance is always picked, which fits the remark in #19630 that only the int32 path would have shown
the fault; the memory after the slots holds zeros; a store outside the cache is an IndexError.
"""

import torch

from tests.reported.comparing import outputs_agree

in_place = ("k_cache", "v_cache")


def reference(k, v, k_cache, v_cache, slots):
    k_cache[slots.long()], v_cache[slots.long()] = k, v
    return k_cache, v_cache


def _kernel(k, v, k_cache, v_cache, slots, fixed):
    assert k.ndim == 2 and k.shape == v.shape and k_cache.shape == v_cache.shape and k_cache.shape[1:] == k.shape[1:]
    assert k.dtype == v.dtype == k_cache.dtype == v_cache.dtype and slots.dtype in (torch.int32, torch.int64)
    assert slots.shape == (len(k),) and len(k) > 0 and len(slots.unique()) == len(slots)
    assert ((slots >= 0) & (slots < len(k_cache))).all()
    memory = torch.cat([slots, torch.zeros_like(slots)])
    rows = memory.view(slots.dtype if fixed else torch.int64)[: len(k)].long()
    k_cache[rows] = k
    v_cache[rows] = v
    return k_cache, v_cache


def bad(k, v, k_cache, v_cache, slots):
    return _kernel(k, v, k_cache, v_cache, slots, fixed=False)


def ok(k, v, k_cache, v_cache, slots):
    return _kernel(k, v, k_cache, v_cache, slots, fixed=True)


def example():
    torch.manual_seed(0)
    return *(torch.randn(n, 128).bfloat16() for n in (16, 16, 256, 256)), torch.randperm(256)[:16]


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 0)


def trigger():
    assert _right(ok, example())
    *tensors, slots = example()
    args = *tensors, slots.int()
    assert _right(ok, args)
    try:
        bad(*args)
    except IndexError:
        return
    raise AssertionError("the faulty kernel ran to its end")
