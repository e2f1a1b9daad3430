"""sgl-project/sglang#35160: the router that picks experts from raw logits returned those logits as the routing weights
when renormalisation was off. Its only softmax sat in the renormalising branch. The weights should then be the chosen
entries of a softmax over all experts.

Chosen: ties go to the lower expert; the shapes; the example renormalises, as the report says the other case had not
been considered. Rests on the report's text alone.
"""

import torch

from tests.reported.comparing import relative_error

kwargs = {"topk": 4, "renormalize": True}


def reference(logits, topk, renormalize):
    ids = logits.float().argsort(dim=-1, descending=True, stable=True)[:, :topk]
    weights = logits.float().softmax(-1).gather(1, ids)
    if renormalize:
        weights = weights / weights.sum(-1, keepdim=True)
    return weights, ids.int()


def _route(logits, topk, renormalize, fixed):
    assert logits.dim() == 2 and 1 <= topk <= logits.shape[1]
    ranked, order = logits.float().sort(dim=-1, descending=True, stable=True)
    weights = ranked[:, :topk].contiguous()
    if renormalize:
        weights = weights.softmax(-1)
    elif fixed:
        weights = ranked.softmax(-1)[:, :topk].contiguous()
    return weights, order[:, :topk].int()


def bad(logits, topk, renormalize):
    return _route(logits, topk, renormalize, False)


def ok(logits, topk, renormalize):
    return _route(logits, topk, renormalize, True)


def example():
    torch.manual_seed(0)
    return (torch.randn(32, 64).bfloat16(),)


def trigger():
    (logits,) = example()
    assert relative_error(ok(logits, **kwargs), reference(logits, **kwargs)) < 1e-5
    want = reference(logits, 4, False)
    assert relative_error(ok(logits, 4, False), want) < 1e-5
    assert relative_error(bad(logits, 4, False), want) > 1
