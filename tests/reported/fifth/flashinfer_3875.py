"""flashinfer-ai/flashinfer#3875: routing picks experts by sigmoid + bias and recovers the unbiased weight by
subtracting the bias again. A sigmoid near 1e-7 is lost beside a bias near 12, and the weights come out as zero.

Chosen: fp32 weights; ties go to the lower expert.
"""

import torch

kwargs = {"top_k": 8, "route_scale": 2.5}


def reference(logits, bias, top_k, route_scale):
    scores = logits.sigmoid()
    ids = (scores + bias).argsort(dim=-1, descending=True, stable=True)[:, :top_k]
    weights = scores.gather(1, ids)
    return weights * route_scale / (weights.sum(-1, keepdim=True) + 1e-20), ids.int()


def _route(logits, bias, top_k, route_scale, fixed):
    assert logits.dtype == torch.float32 and bias.dtype in (torch.bfloat16, torch.float32)
    assert logits.ndim == 2 and bias.shape == logits.shape[1:] and 0 < top_k <= len(bias)
    bias = bias.float()
    ranking = (logits.sigmoid() + bias).clamp_min(torch.finfo(torch.float32).min)
    rounds = []
    for _ in range(top_k):
        rounds.append(ranking.max(-1, keepdim=True))
        ranking = ranking.scatter(1, rounds[-1].indices, -torch.inf)
    best, ids = (torch.cat(part, 1) for part in zip(*rounds))
    weights = logits.gather(1, ids).sigmoid() if fixed else best - bias[ids]
    return weights * route_scale / (weights.sum(-1, keepdim=True) + 1e-20), ids.int()


def bad(logits, bias, top_k, route_scale):
    return _route(logits, bias, top_k, route_scale, False)


def ok(logits, bias, top_k, route_scale):
    return _route(logits, bias, top_k, route_scale, True)


def example():
    return torch.randn(16, 256), torch.randn(256)


def trigger():
    def right(kernel, logits, bias):
        weights, ids = kernel(logits, bias, **kwargs)
        want, want_ids = reference(logits.double(), bias.double(), **kwargs)
        return torch.equal(ids, want_ids) and torch.allclose(weights.double(), want, rtol=1e-4, atol=1e-6)

    torch.manual_seed(0)
    logits, bias = example()
    assert right(ok, logits, bias)
    args = logits / 2 - 17, bias / 4 + 12
    assert right(ok, *args) and not right(bad, *args)
