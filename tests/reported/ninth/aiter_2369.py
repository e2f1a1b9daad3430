"""ROCm/aiter#2369: above 212 tokens per compute unit, biased grouped top-k switches to a fused gate that holds at most
32 experts in a group, without looking at the group's size. Models with larger groups crash on long prefills only.

Chosen: 304 compute units; both paths share their arithmetic; the weights are fp32 and renormalised; ties go to the
lower index.
"""

import torch

from tests.reported.comparing import outputs_agree

COMPUTE_UNITS, GATE_LIMIT = 304, 32


def reference(logits, bias, topk, groups, topk_groups):
    scores = logits.sigmoid()
    choice = (scores + bias).unflatten(1, (groups, -1))
    group_rank = choice.topk(2).values.sum(-1).argsort(dim=1, descending=True, stable=True).argsort(1)
    choice = choice.masked_fill(group_rank[..., None] >= topk_groups, -torch.inf).flatten(1)
    ids = choice.argsort(dim=1, descending=True, stable=True)[:, :topk]
    weights = scores.gather(1, ids)
    return weights / (weights.sum(1, keepdim=True) + 1e-20), ids.int()


def _general(logits, bias, topk, groups, topk_groups, per_group):
    scores = logits.float().sigmoid()
    choice = scores + bias.float()
    merit = choice.unflatten(1, (groups, per_group)).topk(2).values.sum(-1)
    best = merit.argsort(dim=1, descending=True, stable=True)[:, :topk_groups]
    shut = torch.ones_like(merit, dtype=torch.bool).scatter(1, best, False).repeat_interleave(per_group, 1)
    ids = choice.masked_fill(shut, -torch.inf).argsort(dim=1, descending=True, stable=True)[:, :topk]
    weights = scores.gather(1, ids)
    return weights / (weights.sum(1, keepdim=True) + 1e-20), ids.int()


def _fused_gate(logits, bias, topk, groups, topk_groups, per_group):
    if per_group > GATE_LIMIT:
        raise RuntimeError(f"the fused gate cannot hold {per_group} experts in a group")
    return _general(logits, bias, topk, groups, topk_groups, per_group)


def _kernel(logits, bias, topk, groups, topk_groups, fixed):
    assert logits.ndim == 2 and bias.shape == logits.shape[1:] and bias.isfinite().all()
    assert 0 < topk_groups <= groups and len(bias) % groups == 0
    per_group = len(bias) // groups
    assert per_group >= 2 and 0 < topk <= topk_groups * per_group
    general = len(logits) <= COMPUTE_UNITS * 212 or (fixed and per_group > GATE_LIMIT)
    return (_general if general else _fused_gate)(logits, bias, topk, groups, topk_groups, per_group)


def bad(logits, bias, topk, groups, topk_groups):
    return _kernel(logits, bias, topk, groups, topk_groups, fixed=False)


def ok(logits, bias, topk, groups, topk_groups):
    return _kernel(logits, bias, topk, groups, topk_groups, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.randn(16, 256), torch.randn(256) * 0.1, 8, 8, 4


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-5)


def _crashes(kernel, args):
    try:
        kernel(*args)
    except RuntimeError:
        return True
    return False


def trigger():
    assert _right(ok, example())
    few, rest = torch.randn(65, 40), (torch.randn(40) * 0.1, 8, 1, 1)
    args = few.repeat(1000, 1), *rest
    (weights, ids), (want_weights, want_ids) = ok(*args), reference(few, *rest)
    assert torch.allclose(weights, want_weights.repeat(1000, 1)) and torch.equal(ids, want_ids.repeat(1000, 1))
    assert _crashes(bad, args)
