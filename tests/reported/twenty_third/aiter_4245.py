"""ROCm/aiter#4245: in the last tile of an MLA decode kernel, page numbers beyond the sequence fold to slot 0. Their
scores were masked and their values were not, so a NaN in that slot gave zero times NaN in the output. The fix masks the
values too.

Chosen: pages of one token, tiles of 32, and bf16 where the real kernel has fp8. The values are the first 512 elements
of the keys. The kernel is published only as a binary. Rests on the report's text alone.
"""

import torch

from tests.reported.comparing import relative_error

TILE, VALUES = 32, 512


def reference(q, cache, indptr, indices):
    """q is [batch, heads, dim] and cache [slots, dim]. Request i owns the slots indices[indptr[i] : indptr[i + 1]]."""
    out = []
    for query, start, end in zip(q.float(), indptr[:-1].tolist(), indptr[1:].tolist(), strict=True):
        kv = cache[indices[start:end]].float()
        out.append((query @ kv.T * q.shape[2] ** -0.5).softmax(-1) @ kv[:, :VALUES])
    return torch.stack(out).to(q.dtype)


def _kernel(q, cache, indptr, indices, fixed):
    batch, heads, dim = q.shape
    assert cache.shape[1] == dim >= VALUES and indptr.shape == (batch + 1,)
    top = torch.full((batch, heads, 1), torch.finfo(torch.float32).min)
    total, acc = torch.zeros_like(top), torch.zeros(batch, heads, VALUES)
    for first in range(0, int(indptr.diff().max()), TILE):
        busy = (indptr.diff() > first).nonzero()[:, 0]
        place = indptr[busy, None] + first + torch.arange(TILE)
        live = place < indptr[busy + 1, None]
        kv = cache[torch.where(live, indices[place.clamp_max(len(indices) - 1)], 0)].float()
        scores = (q[busy].float() @ kv.mT * dim**-0.5).masked_fill(~live[:, None], -torch.inf)
        values = kv[..., :VALUES].masked_fill(~live[..., None], 0) if fixed else kv[..., :VALUES]
        new = torch.maximum(top[busy], scores.amax(-1, keepdim=True))
        p, shrink = (scores - new).exp(), (top[busy] - new).exp()
        total[busy] = total[busy] * shrink + p.sum(-1, keepdim=True)
        acc[busy], top[busy] = acc[busy] * shrink + p @ values, new
    return (acc / total.masked_fill(total == 0, 1)).to(q.dtype)


def bad(q, cache, indptr, indices):
    return _kernel(q, cache, indptr, indices, False)


def ok(q, cache, indptr, indices):
    return _kernel(q, cache, indptr, indices, True)


def example():
    torch.manual_seed(0)
    q, cache = torch.randn(2, 16, 576).bfloat16(), torch.randn(256, 576).bfloat16()
    return q, cache, torch.tensor([0, 50, 120], dtype=torch.int32), torch.randperm(256)[:120].int()


def trigger():
    stale = example()
    stale[3].copy_(torch.arange(1, 121))
    stale[1][0] = torch.nan
    for args in (example(), stale):
        assert relative_error(ok(*args), reference(*args)) < 0.01
    assert relative_error(bad(*stale), reference(*stale)) > 0.05
