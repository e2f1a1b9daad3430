"""vllm-project/vllm#13474: grouped top-k routing with a correction bias ranks a group by its best expert, not by the
sum of its best two. It also hides the other groups with 0, not -inf, so their experts win over negative scores.

Chosen: both faults of the report are kept; sigmoid scores; ties go to the lower index; the result is a dense matrix
of renormalised weights, so that the order of the experts does not matter.
"""

import torch

from tests.reported.comparing import outputs_agree


def reference(logits, bias, groups=8, top_groups=4, top_k=8):
    scores = logits.sigmoid()
    biased = (scores + bias).unflatten(-1, (groups, -1))
    rank = biased.topk(2).values.sum(-1).argsort(dim=-1, descending=True, stable=True).argsort(-1)
    allowed = biased.masked_fill(rank[..., None] >= top_groups, -torch.inf).flatten(1)
    chosen = allowed.argsort(dim=-1, descending=True, stable=True).argsort(-1) < top_k
    weights = scores * chosen
    return weights / weights.sum(-1, keepdim=True)


def _best(values, k):
    return values.sort(dim=-1, descending=True, stable=True).indices[:, :k]


def _kernel(logits, bias, groups, top_groups, top_k, fixed):
    tokens, experts = logits.shape
    size = experts // groups
    assert experts % groups == 0 and size >= 2 and 0 < top_groups <= groups and 0 < top_k <= top_groups * size
    scores = logits.float().sigmoid()
    biased = scores + bias.float()
    grouped = biased.reshape(tokens, groups, size)
    merit = grouped.topk(2).values.sum(-1) if fixed else grouped.amax(-1)
    keep = torch.zeros(tokens, groups, dtype=torch.bool).scatter(1, _best(merit, top_groups), True)
    ids = _best(torch.where(keep.repeat_interleave(size, 1), biased, -torch.inf if fixed else 0.0), top_k)
    weights = scores.gather(1, ids)
    return torch.zeros(tokens, experts).scatter(1, ids, weights / weights.sum(-1, keepdim=True)).to(logits.dtype)


def bad(logits, bias, groups=8, top_groups=4, top_k=8):
    return _kernel(logits, bias, groups, top_groups, top_k, fixed=False)


def ok(logits, bias, groups=8, top_groups=4, top_k=8):
    return _kernel(logits, bias, groups, top_groups, top_k, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.randn(16, 256), torch.randn(256)


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-4, atol=1e-5)


def trigger():
    assert _right(ok, example())
    assert not _right(bad, example())
    args = (torch.randn(16, 256), torch.rand(256) - 3)
    assert _right(ok, args)
    assert not _right(bad, args)
