"""flashinfer-ai/flashinfer#1865: the persistent attention kernel stores its output with the strides of q, which are not
the output's when q is one part of a split tensor.

Chosen: the fault is as the fix shows it; one request with unpaged keys, on the path that does not split them; the
output starts as zeros, and a store beyond its end is lost; the fixed kernel uses the output's own strides.
"""

import torch

from tests.reported.comparing import outputs_agree

TILE = 16


def reference(q, k, v, causal=True):
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * q.shape[-1] ** -0.5
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(len(k) - len(q) + 1), -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v)


def _kernel(q, k, v, causal, fixed):
    tokens, heads, size = q.shape
    assert k.shape == v.shape and k.shape[2] == size and heads % k.shape[1] == 0 and q.stride(2) == 1
    assert len(k) >= (tokens if causal else 1)
    owner = torch.arange(heads) // (heads // k.shape[1])
    keys, values = (x.float().transpose(0, 1)[owner] for x in (k, v))
    out = torch.zeros_like(q)
    memory = out.as_strided((out.numel(),), (1,))
    per_token, per_head, per_feature = (out if fixed else q).stride()
    for rows in torch.arange(tokens).split(TILE):
        scores = q[rows].float().transpose(0, 1) @ keys.mT * size**-0.5
        if causal:
            scores = scores.where(torch.arange(len(k)) <= rows[:, None] + len(k) - tokens, -torch.inf)
        tile = (scores.softmax(-1) @ values).to(q.dtype)
        at = (
            torch.arange(heads)[:, None, None] * per_head + rows[:, None] * per_token + torch.arange(size) * per_feature
        )
        inside = at < len(memory)
        memory[at[inside]] = tile[inside]
    return out


def bad(q, k, v, causal=True):
    return _kernel(q, k, v, causal, fixed=False)


def ok(q, k, v, causal=True):
    return _kernel(q, k, v, causal, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.randn(32, 4, 64).half(), torch.randn(96, 2, 64).half(), torch.randn(96, 2, 64).half()


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 2e-3)


def trigger():
    assert _right(ok, example())
    args = (torch.randn(32, 4, 128).half().split(64, -1)[0], *example()[1:])
    assert _right(ok, args)
    assert not _right(bad, args)
