"""sgl-project/sglang#37133: the biased top-k router on ROCm sent nearly every GLM-5.2 token to a wrong set of experts.
The wrapper cast the float32 correction bias to the bfloat16 of the logits. That model's biases all lie within a quarter
of a unit near 7, where bfloat16 has only about eight values. The fix widens the logits and leaves the bias alone.

Chosen: one expert group; ties go to the lower expert; the weights are renormalised; only the wrapper's cast is shown,
not the like cast at weight loading; biases are uniform over the reported range. Rests on the report's text alone.
"""

import torch

from tests.reported.comparing import relative_error

kwargs = {"topk": 8}


def reference(logits, bias, topk):
    scores = logits.float().sigmoid()
    ids = (scores + bias.float()).argsort(dim=-1, descending=True, stable=True)[:, :topk]
    weights = scores.gather(1, ids)
    return weights / (weights.sum(-1, keepdim=True) + 1e-20), ids.int()


def _kernel(logits, bias, topk):
    assert logits.dim() == 2 and bias.shape == logits.shape[1:] and 1 <= topk <= logits.shape[1]
    assert logits.dtype == bias.dtype and bias.isfinite().all()
    scores = logits.float().sigmoid()
    choice = scores + bias.float()
    weights = torch.empty(logits.shape[0], topk)
    ids = torch.empty(logits.shape[0], topk, dtype=torch.int32)
    for slot in range(topk):
        best = choice.argmax(-1, keepdim=True)
        weights[:, slot], ids[:, slot] = scores.gather(1, best)[:, 0], best[:, 0]
        choice.scatter_(1, best, float("-inf"))
    return weights / (weights.sum(-1, keepdim=True) + 1e-20), ids


def bad(logits, bias, topk):
    return _kernel(logits, bias.to(logits.dtype), topk)


def ok(logits, bias, topk):
    common = torch.promote_types(logits.dtype, bias.dtype)
    return _kernel(logits.to(common), bias.to(common), topk)


def example():
    torch.manual_seed(0)
    return torch.randn(16, 256).bfloat16(), torch.randn(256) * 0.1


def trigger():
    assert relative_error(ok(*example(), 8), reference(*example(), 8)) < 1e-5
    logits, bias = torch.randn(64, 256).bfloat16(), torch.empty(256).uniform_(6.817, 7.063)
    want = reference(logits, bias, 8)
    assert relative_error(ok(logits, bias, 8), want) < 1e-5
    other_set = (bad(logits, bias, 8)[1].sort().values != want[1].sort().values).any(-1)
    assert other_set.float().mean() > 0.2
