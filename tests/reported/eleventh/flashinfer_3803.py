"""flashinfer-ai/flashinfer#3803: DeepSeek-V3 routing without groups picks experts by sigmoid plus bias, and divides the
unbiased sigmoids by their sum plus an epsilon that was left at zero. When all the picked sigmoids underflow, the
weights are 0/0.

Chosen: only the routing is kept; the sigmoid is taken in fp32; a tie goes to the lower expert.
"""

import torch

from tests.reported.comparing import outputs_agree

kwargs = {"top_k": 4, "scale": 2.5}


def reference(logits, bias, top_k=4, scale=2.5):
    scores = logits.float().sigmoid()
    experts = (scores + bias.float()).argsort(dim=-1, descending=True, stable=True)[:, :top_k]
    weights = scores.gather(1, experts)
    return (scale * weights / (weights.sum(-1, keepdim=True) + 1e-20)).to(logits.dtype), experts.int()


def _kernel(logits, bias, top_k, scale, fixed):
    assert logits.ndim == 2 and bias.shape == logits.shape[1:] and 0 < top_k <= len(bias)
    scores = logits.float().sigmoid()
    experts = (scores + bias.float()).sort(dim=-1, descending=True, stable=True).indices[:, :top_k]
    picked = scores.take_along_dim(experts, 1)
    total = picked.sum(-1, keepdim=True) + (1e-20 if fixed else 0.0)
    return (picked * scale / total).to(logits.dtype), experts.int()


def bad(logits, bias, top_k=4, scale=2.5):
    return _kernel(logits, bias, top_k, scale, fixed=False)


def ok(logits, bias, top_k=4, scale=2.5):
    return _kernel(logits, bias, top_k, scale, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.randn(8, 64).bfloat16(), torch.randn(64).bfloat16()


def trigger():
    assert outputs_agree(reference, ok, example(), 1e-2)
    args = logits, bias = example()
    bias[:4], logits[3, :4] = 8, -120
    assert outputs_agree(reference, ok, args, 1e-2)
    assert not outputs_agree(reference, bad, args, 1e-2)
