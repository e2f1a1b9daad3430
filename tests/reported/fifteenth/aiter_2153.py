"""ROCm/aiter#2153 (its second fault): the biased grouped top-k shares each expert group among 64 / groups lanes, but
merges their results only for 2, 4 or 8 lanes. With 4 groups there is no merge, and a group is scored from the few
experts that one lane saw.

Chosen: sigmoid scores, lanes that take a group's experts in turn with the first lane's score being used, renormalised
weights, and each token's experts listed by index.
"""

import torch
import torch.nn.functional as F

WAVE = 64


def _route(scores, biased, group_scores, top_groups, top_k):
    best = group_scores.argsort(dim=1, descending=True, stable=True)[:, :top_groups]
    allowed = torch.zeros_like(group_scores, dtype=torch.bool).scatter(1, best, True)
    biased = biased.masked_fill(~allowed.repeat_interleave(biased.shape[1] // allowed.shape[1], 1), -torch.inf)
    ids = biased.argsort(dim=1, descending=True, stable=True)[:, :top_k].sort(1).values
    weights = scores.gather(1, ids)
    return weights / weights.sum(1, keepdim=True), ids.int()


def reference(logits, bias, groups, top_groups, top_k):
    scores = logits.to(torch.promote_types(logits.dtype, torch.float32)).sigmoid()
    biased = scores + bias
    return _route(scores, biased, biased.unflatten(1, (groups, -1)).topk(2).values.sum(2), top_groups, top_k)


def _kernel(logits, bias, groups, top_groups, top_k, fixed):
    assert logits.ndim == 2 and logits.numel() > 0 and bias.shape == logits.shape[1:]
    assert logits.dtype == bias.dtype and logits.dtype in (torch.float16, torch.bfloat16, torch.float32)
    assert 1 <= top_groups <= groups and WAVE % groups == 0 and logits.shape[1] % groups == 0
    size, lanes = logits.shape[1] // groups, WAVE // groups
    assert size >= 2 and 1 <= top_k <= top_groups * size
    scores = logits.float().sigmoid()
    biased = scores + bias.float()
    shares = F.pad(biased.unflatten(1, (groups, size)), (0, -size % (2 * lanes)), value=-torch.inf)
    pairs = shares.unflatten(2, (-1, lanes)).topk(2, dim=2).values
    merged = pairs.flatten(2).topk(2).values if fixed or lanes in (2, 4, 8) else pairs[..., 0]
    return _route(scores, biased, merged.sum(2), top_groups, top_k)


def bad(logits, bias, groups, top_groups, top_k):
    return _kernel(logits, bias, groups, top_groups, top_k, fixed=False)


def ok(logits, bias, groups, top_groups, top_k):
    return _kernel(logits, bias, groups, top_groups, top_k, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.randn(16, 256), torch.randn(256), 8, 4, 8


def _right(kernel, args):
    want = reference(*(a.double() if torch.is_tensor(a) and a.is_floating_point() else a for a in args))
    pairs = zip(kernel(*args), want, strict=True)
    return all(a.shape == b.shape and torch.allclose(a.double(), b.double(), rtol=1e-4, atol=1e-6) for a, b in pairs)


def trigger():
    assert _right(ok, example())
    args = *example()[:2], 4, 2, 8
    assert _right(ok, args)
    assert not _right(bad, args)
