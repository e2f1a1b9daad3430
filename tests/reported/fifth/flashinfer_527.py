"""flashinfer-ai/flashinfer#527: appending to the paged KV cache derives the cache's strides from its shape, so it
writes to the wrong places when the cache is a view, such as one half of a combined key and value tensor.

Chosen: the NHD layout; each new token comes with its request and position, in place of the append offsets.
"""

import torch

in_place = ["k_cache", "v_cache"]


def reference(key, value, requests, positions, k_cache, v_cache, page_ids, page_indptr):
    page_size = k_cache.shape[1]
    for i, (request, position) in enumerate(zip(requests.tolist(), positions.tolist())):
        page = page_ids[page_indptr[request] + position // page_size]
        k_cache[page, position % page_size] = key[i]
        v_cache[page, position % page_size] = value[i]
    return k_cache, v_cache


def _append(key, value, requests, positions, k_cache, v_cache, page_ids, page_indptr, fixed):
    pages, page_size, heads, size = k_cache.shape
    assert key.dtype == value.dtype == k_cache.dtype == v_cache.dtype and v_cache.shape == k_cache.shape
    assert key.shape == value.shape == (len(requests), heads, size) and positions.shape == requests.shape
    assert ((requests >= 0) & (requests < len(page_indptr) - 1) & (positions >= 0)).all()
    entry = page_indptr[requests] + positions // page_size
    assert (entry < page_indptr[requests + 1]).all()
    page, row = page_ids[entry].long(), positions.long() % page_size
    assert ((page >= 0) & (page < pages)).all() and len((page * page_size + row).unique()) == len(page)
    for cache, new in ((k_cache, key), (v_cache, value)):
        strides = cache.stride() if fixed else (page_size * heads * size, heads * size, size, 1)
        cache.as_strided(cache.shape, strides)[page, row] = new
    return k_cache, v_cache


def bad(key, value, requests, positions, k_cache, v_cache, page_ids, page_indptr):
    return _append(key, value, requests, positions, k_cache, v_cache, page_ids, page_indptr, False)


def ok(key, value, requests, positions, k_cache, v_cache, page_ids, page_indptr):
    return _append(key, value, requests, positions, k_cache, v_cache, page_ids, page_indptr, True)


def example():
    key, value = (torch.randn(33, 4, 64, dtype=torch.float16) for _ in range(2))
    k_cache, v_cache = (torch.randn(8, 16, 4, 64, dtype=torch.float16) for _ in range(2))
    requests = torch.tensor([0] * 25 + [1] * 8, dtype=torch.int32)
    positions = torch.cat([torch.arange(25), torch.arange(8)]).int()
    page_ids, page_indptr = torch.arange(3, dtype=torch.int32), torch.tensor([0, 2, 3], dtype=torch.int32)
    return key, value, requests, positions, k_cache, v_cache, page_ids, page_indptr


def trigger():
    def right(kernel, args):
        want = reference(*(a.double() if a.is_floating_point() else a for a in args))
        return all(torch.equal(got.double(), w) for got, w in zip(kernel(*args), want))

    def combined():
        args = example()
        return *args[:4], *torch.stack(args[4:6], 1).unbind(1), *args[6:]

    torch.manual_seed(0)
    assert right(ok, example())
    assert right(ok, combined()) and not right(bad, combined())
