"""sgl-project/sglang#38320: the Inkling gate divides the sigmoids of the chosen and shared experts by their sum.
When all their logits are very negative, each 1 / (1 + exp(-x)) is zero in fp32 and the weights are NaN.

Chosen: the fix normalises in log space, as the report rules out an epsilon; the shared experts are the last two
columns; ties go to the lower index; no routing scale.
"""

import torch
import torch.nn.functional as F

TOPK, SHARED = 6, 2


def reference(logits, bias):
    routed, shared = logits[:, :-SHARED], logits[:, -SHARED:]
    ids = (routed.sigmoid() + bias).argsort(dim=1, descending=True, stable=True)[:, :TOPK]
    return F.logsigmoid(torch.cat([routed.gather(1, ids), shared], 1)).softmax(1), ids


def _kernel(logits, bias, fixed):
    assert logits.dim() == 2 and bias.shape == (logits.shape[1] - SHARED,) and len(bias) >= TOPK
    assert logits.dtype == bias.dtype and logits.dtype in (torch.float32, torch.float64)
    score = (logits[:, :-SHARED].sigmoid() + bias).clamp(min=torch.finfo(logits.dtype).min)
    picks = []
    for _ in range(TOPK):
        picks.append(score.argmax(1, keepdim=True))
        score = score.scatter(1, picks[-1], -torch.inf)
    ids = torch.cat(picks, 1)
    active = torch.cat([logits.gather(1, ids), logits[:, -SHARED:]], 1)
    if fixed:
        log_weight = active.clamp(max=0) - (-active.abs()).exp().log1p()
        weight = (log_weight - log_weight.amax(1, keepdim=True)).exp()
    else:
        weight = 1 / (1 + (-active).exp())
    return weight / weight.sum(1, keepdim=True), ids


def bad(logits, bias):
    return _kernel(logits, bias, False)


def ok(logits, bias):
    return _kernel(logits, bias, True)


def example():
    return torch.randn(16, 256 + SHARED), torch.randn(256) * 0.1


def _matches(fn, logits, bias):
    (weight, ids), (want, want_ids) = fn(logits, bias), reference(logits.double(), bias.double())
    return torch.equal(ids, want_ids) and torch.allclose(weight.double(), want, atol=1e-6)


def trigger():
    torch.manual_seed(0)
    logits, bias = example()
    assert _matches(ok, logits, bias)
    logits[0] = -100
    assert _matches(ok, logits, bias) and not _matches(bad, logits, bias)
