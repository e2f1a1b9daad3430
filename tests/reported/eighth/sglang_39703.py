"""sgl-project/sglang#39703: in Triton extend attention a custom mask replaces the causal one, yet with is_causal set
the loop over the keys still ends with the query tile, and later keys that the mask allows are missed.

Chosen: from the report's text alone; one request, whose keys are the cached prefix and then the new tokens; tiles of
64; every query sees a key.
"""

import torch

from tests.reported.comparing import outputs_agree

TILE = 64


def reference(q, k, v, custom_mask=None, is_causal=True):
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * q.shape[-1] ** -0.5
    if custom_mask is not None:
        scores = scores.masked_fill(~custom_mask, -torch.inf)
    elif is_causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(len(k) - len(q) + 1), -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v)


def _kernel(q, k, v, custom_mask, is_causal, fixed):
    prefix = len(k) - len(q)
    assert prefix >= 0 and k.shape[:2] == v.shape[:2] and q.shape[1] % k.shape[1] == 0
    assert custom_mask is None or (custom_mask.shape == (len(q), len(k)) and custom_mask.any(1).all())
    owner = torch.arange(q.shape[1]) // (q.shape[1] // k.shape[1])
    keys, values = (x.float().transpose(0, 1)[owner] for x in (k, v))
    out = q.new_empty(*q.shape[:2], v.shape[2])
    for first in range(0, len(q), TILE):
        rows = torch.arange(first, min(first + TILE, len(q)))
        whole = not is_causal or (fixed and custom_mask is not None)
        end = len(k) if whole else prefix + first + len(rows)
        tile = q[rows].float().transpose(0, 1) * q.shape[-1] ** -0.5
        top, total, acc = torch.full((q.shape[1], len(rows), 1), torch.finfo().min), 0, 0
        for cols in torch.arange(end).split(TILE):
            scores = tile @ keys[:, cols].mT
            if custom_mask is not None:
                scores = scores.where(custom_mask[rows][:, cols], -torch.inf)
            elif is_causal:
                scores = scores.where(cols <= prefix + rows[:, None], -torch.inf)
            new_top = torch.maximum(top, scores.amax(-1, keepdim=True))
            p, shrink = (scores - new_top).exp(), (top - new_top).exp()
            top, total, acc = new_top, total * shrink + p.sum(-1, keepdim=True), acc * shrink + p @ values[:, cols]
        out[rows] = (acc / total).transpose(0, 1).to(q.dtype)
    return out


def bad(q, k, v, custom_mask=None, is_causal=True):
    return _kernel(q, k, v, custom_mask, is_causal, fixed=False)


def ok(q, k, v, custom_mask=None, is_causal=True):
    return _kernel(q, k, v, custom_mask, is_causal, fixed=True)


def example():
    torch.manual_seed(0)
    q, k, v = (torch.randn(tokens, heads, 32).bfloat16() for tokens, heads in ((96, 4), (128, 2), (128, 2)))
    return q, k, v, torch.ones(96, 128, dtype=torch.bool).tril(32)


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-2)


def trigger():
    assert _right(ok, example())
    args = (*example()[:3], torch.ones(96, 128, dtype=torch.bool))  # one bidirectional block
    assert _right(ok, args)
    assert not _right(bad, args)
