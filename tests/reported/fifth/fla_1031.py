"""fla-org/flash-linear-attention#1031: one-step attention decoding splits a wide value head over several programs,
and each of them stores its part at the start of the output row.

Chosen: value blocks of 128 (the Ampere setting); the programs run in order; unwritten output holds zeros; no gate
or sink.
"""

import itertools

import torch

BLOCK_V = 128


def reference(q, k, v, cu_seqlens):
    group = q.shape[1] // k.shape[1]
    rows = []
    for query, (start, end) in zip(q, itertools.pairwise(cu_seqlens.tolist())):
        keys, values = (t[start:end].repeat_interleave(group, 1) for t in (k, v))
        p = (torch.einsum("hd,nhd->hn", query, keys) * q.shape[-1] ** -0.5).softmax(-1)
        rows.append(torch.einsum("hn,nhd->hd", p, values))
    return torch.stack(rows)


def _decode(q, k, v, cu_seqlens, fixed):
    batch, heads, size = q.shape
    tokens, kv_heads, value_size = v.shape
    assert q.dtype == k.dtype == v.dtype and q.dtype in (torch.float16, torch.bfloat16, torch.float32)
    assert k.shape == (tokens, kv_heads, size) and size > 0 and heads % kv_heads == 0
    assert len(cu_seqlens) == batch + 1 and cu_seqlens[0] >= 0 and cu_seqlens[-1] <= tokens
    assert (cu_seqlens.diff() > 0).all()
    out = q.new_zeros(batch, heads, value_size)
    for i, (start, end) in enumerate(itertools.pairwise(cu_seqlens.tolist())):
        query = q[i].float().unflatten(0, (kv_heads, -1)) * size**-0.5
        p = (query @ k[start:end].float().permute(1, 2, 0)).softmax(-1)
        for first in range(0, value_size, BLOCK_V):
            block = v[start:end, :, first : first + BLOCK_V].float().transpose(0, 1)
            acc = torch.nn.functional.pad((p @ block).flatten(0, 1), (0, BLOCK_V - block.shape[-1]))
            offset = first if fixed else 0
            out[i, :, offset : offset + BLOCK_V] = acc[:, : value_size - offset]
    return out


def bad(q, k, v, cu_seqlens):
    return _decode(q, k, v, cu_seqlens, False)


def ok(q, k, v, cu_seqlens):
    return _decode(q, k, v, cu_seqlens, True)


def example():
    k, v = (torch.randn(150, 2, 64, dtype=torch.float16) for _ in range(2))
    return torch.randn(3, 8, 64, dtype=torch.float16), k, v, torch.tensor([0, 30, 94, 150], dtype=torch.int32)


def trigger():
    def right(kernel, *args):
        want = reference(*(a.double() for a in args[:3]), args[3])
        return torch.allclose(kernel(*args).double(), want, rtol=2e-3, atol=1e-4)

    torch.manual_seed(0)
    q, k, v, cu_seqlens = example()
    assert right(ok, q, k, v, cu_seqlens)
    v = torch.randn(150, 2, 320, dtype=torch.float16)
    assert right(ok, q, k, v, cu_seqlens) and not right(bad, q, k, v, cu_seqlens)
