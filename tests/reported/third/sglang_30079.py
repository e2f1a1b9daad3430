"""sgl-project/sglang#30079: the router picks the lowest lane that equals the row's maximum. On a padding row of NaN
no lane does, so the sentinel N + 1 comes out as an expert id and the next kernel indexes out of bounds.

Chosen: softmax scoring, ranked on the logits, with ties going to the lowest id. The port stops at the ids.
"""

import torch

from tests.reported.comparing import outputs_agree


def reference(logits, topk):
    key = logits.masked_fill(logits.isnan(), -torch.inf)
    ids = key.sort(dim=-1, descending=True, stable=True).indices[:, :topk]
    scores = logits.to(torch.promote_types(logits.dtype, torch.float32)).softmax(-1)
    return scores.gather(-1, ids), ids.int()


def _kernel(logits, topk, fixed):
    tokens, experts = logits.shape
    assert 0 < topk <= experts
    key = logits.float()
    scores = (key - key.amax(-1, keepdim=True)).exp()
    scores = scores / scores.sum(-1, keepdim=True)
    if fixed:
        key = torch.where(key.isnan(), -torch.inf, key)
    lanes = torch.arange(experts)
    free = torch.ones(tokens, experts, dtype=torch.bool)
    weights, ids = [], []
    for _ in range(topk):
        best = torch.where(free, key, -torch.inf).amax(-1, keepdim=True)
        winner = torch.where(free & (key == best), lanes, experts + 1).amin(-1)
        chosen = lanes == winner[:, None]
        weights.append(torch.where(chosen, scores, 0.0).sum(-1))
        ids.append(winner)
        free &= ~chosen
    return torch.stack(weights, -1), torch.stack(ids, -1).int()


def bad(logits, topk):
    return _kernel(logits, topk, fixed=False)


def ok(logits, topk):
    return _kernel(logits, topk, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.randn(16, 64), 4


def trigger():
    assert outputs_agree(reference, ok, example(), 1e-5)
    logits = torch.randn(4, 128)
    logits[-1] = torch.nan
    assert bad(logits, 8)[1].max() == 129
    assert not outputs_agree(reference, bad, (logits, 8), 1e-5)
    assert outputs_agree(reference, ok, (logits, 8), 1e-5)
