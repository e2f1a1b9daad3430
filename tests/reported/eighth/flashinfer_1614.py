"""flashinfer-ai/flashinfer#1614: BatchAttention merges split-KV rows into the query head given by a row's place in the
merge list. That holds only if the heads of a token are all split or all unsplit, which fails when the group size does
not divide the query tile.

Chosen: the fault is as the fix shows it, leaving out its change to the chunk count; one causal request with unpaged
keys; a tile is split above 128 keys, where the planner derives that limit from the load; the output starts as zeros.
"""

import torch

from tests.reported.comparing import outputs_agree

TILE = 128
KV_LIMIT = 128


def reference(q, k, v):
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * q.shape[-1] ** -0.5
    scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(len(k) - len(q) + 1), -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v)


def _kernel(q, k, v, fixed):
    tokens, heads, size = q.shape
    assert k.shape == v.shape and k.shape[2] == size and heads % k.shape[1] == 0 and len(k) >= tokens > 0
    group = heads // k.shape[1]
    packed = q.float().unflatten(1, (-1, group)).transpose(0, 1).flatten(1, 2) * size**-0.5
    keys, values = k.float().transpose(0, 1), v.float().transpose(0, 1)
    out, listed = torch.zeros(k.shape[1], tokens, group, size), 0
    for rows in torch.arange(tokens * group).split(TILE):
        token, head = rows // group, rows % group
        last_key = token + len(k) - tokens
        partials, lses = [], []
        for cols in torch.arange(int(last_key[-1]) + 1).split(KV_LIMIT):
            seen = cols <= last_key[:, None]
            scores = (packed[:, rows] @ keys[:, cols].mT).where(seen, -torch.inf)
            partials.append(scores.softmax(-1).where(seen, 0) @ values[:, cols])
            lses.append(scores.logsumexp(-1, keepdim=True))
        if len(partials) == 1:
            out[:, token, head] = partials[0]
            continue
        if not fixed:
            head = (listed + torch.arange(len(rows))) % group
        out[:, token, head] = (torch.stack(lses).softmax(0) * torch.stack(partials)).sum(0)
        listed += len(rows)
    return out.transpose(0, 1).reshape(q.shape).to(q.dtype)


def bad(q, k, v):
    return _kernel(q, k, v, fixed=False)


def ok(q, k, v):
    return _kernel(q, k, v, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.randn(64, 8, 64).half(), torch.randn(256, 2, 64).half(), torch.randn(256, 2, 64).half()


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 2e-3)


def trigger():
    assert _right(ok, example())
    # Seven query heads to a KV head, and only the later tiles are split.
    args = tuple(torch.randn(tokens, heads, 64).half() for tokens, heads in ((160, 7), (200, 1), (200, 1)))
    assert _right(ok, args)
    assert not _right(bad, args)
