"""flashinfer-ai/flashinfer#1148: causal prefill packs tokens and grouped heads into one axis, and rounds down when it
turns a tile's end back into a token. If the group does not divide the tile, the last token can miss a tile of keys.

Chosen: tiles of 128 packed queries and 64 keys, and trigger lengths to suit them, with the report's group of 7.
"""

import torch

from tests.reported.comparing import output_error


def reference(q, k, v):
    group = q.shape[1] // k.shape[1]
    k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    scores = torch.einsum("qhd,khd->hqk", q * q.shape[2] ** -0.5, k)
    seen = torch.ones(len(q), len(k), dtype=torch.bool).tril(len(k) - len(q))
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~seen, -torch.inf).softmax(-1), v)


def _kernel(q, k, v, fixed):
    (length, heads, dim), (kv_length, kv_heads, _) = q.shape, k.shape
    assert heads % kv_heads == 0 and length <= kv_length
    group = heads // kv_heads
    packed = q.float().unflatten(1, (kv_heads, group)).transpose(0, 1).flatten(1, 2) * dim**-0.5
    keys, values = k.float().transpose(0, 1), v.float().transpose(0, 1)
    out = torch.empty(kv_heads, length * group, v.shape[2])
    for start in range(0, length * group, 128):
        rows = torch.arange(start, min(start + 128, length * group))
        tokens = -(-(start + 128) // group) if fixed else (start + 128) // group
        end = min(kv_length, -(-(kv_length - length + tokens) // 64) * 64)
        seen = torch.arange(end) <= (rows // group + kv_length - length)[:, None]
        scores = (packed[:, rows] @ keys[:, :end].mT).masked_fill(~seen, -torch.inf)
        out[:, rows] = scores.softmax(-1) @ values[:, :end]
    return out.unflatten(1, (length, group)).transpose(0, 1).flatten(1, 2).to(q.dtype)


def bad(q, k, v):
    return _kernel(q, k, v, fixed=False)


def ok(q, k, v):
    return _kernel(q, k, v, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.randn(64, 8, 64).half(), torch.randn(128, 2, 64).half(), torch.randn(128, 2, 64).half()


def trigger():
    assert output_error(reference, ok, example()) < 1e-3
    assert output_error(reference, bad, example()) < 1e-3
    args = torch.randn(37, 7, 64).half(), torch.randn(83, 1, 64).half(), torch.randn(83, 1, 64).half()
    assert output_error(reference, ok, args) < 1e-3
    assert output_error(reference, bad, args) > 1e-2
