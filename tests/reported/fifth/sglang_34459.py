"""sgl-project/sglang#34459: the sqrt-softplus router computes log(1 + exp(x)), which is exactly zero in fp32 below
about -16.6. A token whose chosen experts are all that low gets zero weights after renormalising.

Chosen: only the Triton router, of the three faults in the fix; both versions pass x through above 20; 1e-20 is
added to the sum; ties go to the lower expert; the fixed tail is exp(x / 2), so that it does not underflow early.
"""

import torch
import torch.nn.functional as F

kwargs = {"top_k": 6}


def reference(logits, bias, top_k):
    scores = F.softplus(logits).sqrt()
    ids = (scores + bias).argsort(dim=-1, descending=True, stable=True)[:, :top_k]
    weights = scores.gather(1, ids)
    return weights / (weights.sum(-1, keepdim=True) + 1e-20), ids.int()


def _route(logits, bias, top_k, fixed):
    assert logits.dtype == bias.dtype == torch.float32
    assert logits.ndim == 2 and bias.shape == logits.shape[1:] and 0 < top_k <= len(bias)
    if fixed:
        scores = torch.where(logits < -20, (logits / 2).exp(), logits.exp().log1p().sqrt())
    else:
        scores = (1 + logits.exp()).log().sqrt()
    scores = torch.where(logits > 20, logits.sqrt(), scores)
    ranking = (scores + bias).clamp_min(torch.finfo(torch.float32).min)
    picks = []
    for _ in range(top_k):
        picks.append(ranking.argmax(-1, keepdim=True))
        ranking = ranking.scatter(1, picks[-1], -torch.inf)
    ids = torch.cat(picks, 1)
    weights = scores.gather(1, ids)
    return weights / (weights.sum(-1, keepdim=True) + 1e-20), ids.int()


def bad(logits, bias, top_k):
    return _route(logits, bias, top_k, False)


def ok(logits, bias, top_k):
    return _route(logits, bias, top_k, True)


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
    assert right(ok, logits - 25, bias) and not right(bad, logits - 25, bias)
