"""flashinfer-ai/flashinfer#1206: for small batches the planner of the persistent attention kernel cut the keys into
chunks that were no multiple of the kernel's tile. The kernel works out which tiles need a mask as if each chunk began
on a tile boundary, so lanes past a chunk's end could stay unmasked. The fix plans only whole tiles.

Chosen: decoding over ragged keys; 132 multiprocessors and a tile of 128; key lanes that were not loaded hold NaN, as
the report describes, and value lanes hold zero.
"""

import torch

from tests.reported.comparing import relative_error

TILE, CLUSTERS = 128, 132


def reference(q, k, v, kv_indptr):
    out, bounds = [], kv_indptr.tolist()
    for row, start, end in zip(q.float(), bounds, bounds[1:]):
        keys, values = (t[start:end].float().repeat_interleave(q.shape[1] // k.shape[1], 1) for t in (k, v))
        p = (torch.einsum("hd,khd->hk", row, keys) * q.shape[-1] ** -0.5).softmax(-1)
        out.append(torch.einsum("hk,khd->hd", p, values))
    return torch.stack(out).to(q.dtype)


def _chunk_size(work, fixed):
    share = max(-(-work // CLUSTERS), 1)
    for limit, size in ((128, 128),) if fixed else ((8, 32), (16, 64), (32, 128), (64, 192)):
        if share <= limit:
            return size
    return -(-share // 256) * 256


def _chunk(row, keys, values, start, end):
    """Output and log-sum-exp of one chunk; row is (key heads, group, width)."""
    lanes = torch.arange((-(-end // TILE) - start // TILE) * TILE)
    inside, at = start + lanes < end, (start + lanes).clamp(max=end - 1)
    masked_tile = (lanes // TILE >= end // TILE - start // TILE) | (lanes < TILE)
    scores = torch.einsum("hgd,khd->hgk", row, keys[at]).masked_fill(~inside, float("nan"))
    scores = scores.masked_fill(masked_tile & ~inside, float("-inf"))
    tile_values = values[at].masked_fill(~inside[:, None, None], 0)
    return torch.einsum("hgk,khd->hgd", scores.softmax(-1), tile_values), scores.logsumexp(-1)


def _kernel(q, k, v, kv_indptr, fixed):
    assert k.shape == v.shape and q.shape[1] % k.shape[1] == 0 and len(kv_indptr) == len(q) + 1
    bounds, out = kv_indptr.tolist(), torch.zeros(q.shape)
    size = _chunk_size((bounds[-1] - bounds[0]) * k.shape[1], fixed)
    for i, (first, last) in enumerate(zip(bounds, bounds[1:])):
        row = q[i].float().unflatten(0, (k.shape[1], -1)) * q.shape[-1] ** -0.5
        keys, values = k[first:last].float(), v[first:last].float()
        parts = [_chunk(row, keys, values, s, min(s + size, len(keys))) for s in range(0, len(keys), size)]
        if parts:
            partial, lse = (torch.stack(t) for t in zip(*parts))
            out[i] = (partial * lse.softmax(0)[..., None]).sum(0).flatten(0, 1)
    return out.to(q.dtype)


def bad(q, k, v, kv_indptr):
    return _kernel(q, k, v, kv_indptr, False)


def ok(q, k, v, kv_indptr):
    return _kernel(q, k, v, kv_indptr, True)


def _inputs(lengths):
    torch.manual_seed(0)
    k, v = (torch.randn(sum(lengths), 4, 64).half() for _ in range(2))
    return torch.randn(len(lengths), 8, 64).half(), k, v, torch.tensor([0, *lengths]).cumsum(0).int()


def example():
    return _inputs([146, 67, 200])


def trigger():
    assert relative_error(ok(*example()), reference(*example())) < 2e-3
    args = _inputs([700, 600])
    assert relative_error(ok(*args), reference(*args)) < 2e-3
    assert relative_error(bad(*args), reference(*args)) > 0.5
