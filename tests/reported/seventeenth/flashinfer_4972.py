"""flashinfer-ai/flashinfer#4972: FA2 prefill with a sliding window and no causal mask was wrong on the leading query
rows whenever the keys were split into chunks. The chunk count assumed that a query tile sees at most the window plus
one tile of keys, which holds only under a causal mask, so the last keys were never visited.

Chosen: rests on the text of the report and of its fix (#4992). One request with unpaged keys. The planner is reduced to
a choice of tile and the smallest chunk, in steps of 128 keys, that fits 264 thread blocks. The chunks of a tile are
joined before one softmax instead of being merged after it.
"""

import torch

from tests.reported.comparing import is_near

MAX_BLOCKS = 264


def reference(q, k, v, causal=True, window_left=-1):
    group = q.shape[1] // k.shape[1]
    keys, values = (t.float().repeat_interleave(group, 1).transpose(0, 1) for t in (k, v))
    position, key = torch.arange(len(q))[:, None] + len(k) - len(q), torch.arange(len(k))
    logits = q.float().transpose(0, 1) @ keys.mT * q.shape[2] ** -0.5
    if causal:
        logits = logits.masked_fill(key > position, float("-inf"))
    if window_left >= 0:
        logits = logits.masked_fill(key < position - window_left, float("-inf"))
    return (logits.softmax(-1) @ values).transpose(0, 1).to(q.dtype)


def _cdiv(a, b):
    return -(-a // b)


def _prefill(q, k, v, causal, window_left, fixed):
    assert q.dim() == k.dim() == 3 and k.shape == v.shape and q.shape[2] == k.shape[2]
    assert q.dtype == k.dtype == v.dtype and q.dtype in (torch.float16, torch.bfloat16, torch.float32)
    assert q.numel() > 0 and k.numel() > 0 and q.shape[1] % k.shape[1] == 0
    (qo_len, heads, dim), (kv_len, kv_heads, _) = q.shape, k.shape
    assert not causal or qo_len <= kv_len
    group = heads // kv_heads
    rows = qo_len * group
    tile = 128 if rows > 64 else 64 if rows > 16 else 16
    span = kv_len
    if window_left >= 0:
        span = min(kv_len, window_left + (qo_len if fixed and not causal else tile))
    chunk = 128
    while chunk < span and _cdiv(rows, tile) * _cdiv(span, chunk) * kv_heads > MAX_BLOCKS:
        chunk += 128
    chunks = _cdiv(span, chunk)

    packed = q.float().reshape(qo_len, kv_heads, group, dim).transpose(0, 1).reshape(kv_heads, rows, dim)
    keys, values = k.float().transpose(0, 1), v.float().transpose(0, 1)
    out = torch.empty(kv_heads, rows, dim)
    for first in range(0, rows, tile):
        position = torch.arange(first, min(first + tile, rows))[:, None] // group + kv_len - qo_len
        start = max(int(position[0]) - window_left, 0) if window_left >= 0 else 0
        stop = min(start + chunks * chunk, kv_len) if chunks > 1 else kv_len
        key = torch.arange(start, stop)
        logits = packed[:, first : first + tile] @ keys[:, start:stop].mT * dim**-0.5
        if causal:
            logits = logits.masked_fill(key > position, float("-inf"))
        if window_left >= 0:
            logits = logits.masked_fill(key < position - window_left, float("-inf"))
        out[:, first : first + tile] = logits.softmax(-1) @ values[:, start:stop]
    return out.view(kv_heads, qo_len, group, dim).transpose(0, 1).reshape(q.shape).to(q.dtype)


def bad(q, k, v, causal=True, window_left=-1):
    return _prefill(q, k, v, causal, window_left, False)


def ok(q, k, v, causal=True, window_left=-1):
    return _prefill(q, k, v, causal, window_left, True)


kwargs = {"causal": True, "window_left": 33}


def _inputs(qo_len, kv_len, heads, kv_heads, dim):
    shapes = ((qo_len, heads, dim), (kv_len, kv_heads, dim), (kv_len, kv_heads, dim))
    return tuple(torch.randn(shape, dtype=torch.float16) for shape in shapes)


def example():
    torch.manual_seed(0)
    return _inputs(37, 97, 4, 2, 64)


def trigger():
    args = example()
    assert is_near(ok(*args, **kwargs), reference(*args, **kwargs), 2e-3)
    long = (*_inputs(300, 4096, 8, 2, 128), False, 333)
    want, got = reference(*long), bad(*long)
    assert is_near(ok(*long), want, 2e-3)
    assert not is_near(got[:128], want[:128], 2e-2) and is_near(got[128:], want[128:], 2e-3)
