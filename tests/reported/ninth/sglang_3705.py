"""sgl-project/sglang#3705: grouped top-k routing shuts out the groups that lost by setting their scores to zero. When
the biased scores in the winning groups are negative, the experts that were shut out outrank them.

Chosen: sigmoid scores with a correction bias; the weights are fp32 and renormalised; ties go to the lower index.
"""

import torch

from tests.reported.comparing import outputs_agree


def reference(logits, bias, topk, groups, topk_groups):
    scores = logits.sigmoid()
    choice = (scores + bias).unflatten(1, (groups, -1))
    group_rank = choice.topk(2).values.sum(-1).argsort(dim=1, descending=True, stable=True).argsort(1)
    choice = choice.masked_fill(group_rank[..., None] >= topk_groups, -torch.inf).flatten(1)
    ids = choice.argsort(dim=1, descending=True, stable=True)[:, :topk]
    weights = scores.gather(1, ids)
    return weights / (weights.sum(1, keepdim=True) + 1e-20), ids.int()


def _kernel(logits, bias, topk, groups, topk_groups, fixed):
    assert logits.ndim == 2 and bias.shape == logits.shape[1:] and bias.isfinite().all()
    assert 0 < topk_groups <= groups and len(bias) % groups == 0
    per_group = len(bias) // groups
    assert per_group >= 2 and 0 < topk <= topk_groups * per_group
    scores = logits.float().sigmoid()
    choice = scores + bias.float()
    merit = choice.unflatten(1, (groups, per_group)).topk(2).values.sum(-1)
    best = merit.argsort(dim=1, descending=True, stable=True)[:, :topk_groups]
    shut = torch.ones_like(merit, dtype=torch.bool).scatter(1, best, False).repeat_interleave(per_group, 1)
    ids = choice.masked_fill(shut, -torch.inf if fixed else 0.0).argsort(dim=1, descending=True, stable=True)[:, :topk]
    weights = scores.gather(1, ids)
    return weights / (weights.sum(1, keepdim=True) + 1e-20), ids.int()


def bad(logits, bias, topk, groups, topk_groups):
    return _kernel(logits, bias, topk, groups, topk_groups, fixed=False)


def ok(logits, bias, topk, groups, topk_groups):
    return _kernel(logits, bias, topk, groups, topk_groups, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.randn(16, 64), torch.rand(64), 6, 8, 4


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-5)


def trigger():
    assert _right(ok, example())
    args = torch.randn(16, 64), torch.rand(64) - 1.5, 6, 8, 4
    assert _right(ok, args)
    assert not _right(bad, args)
