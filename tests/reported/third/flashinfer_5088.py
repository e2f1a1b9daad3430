"""flashinfer-ai/flashinfer#5088: one pass of the softmax rounds logit / temperature, while another fuses the scaling
with the subtraction of the maximum. At a low temperature the two disagree and a row no longer sums to one.

Chosen: the fused multiply-add is emulated in fp64 and placed in the last pass, which gives the reported 1.0013437.
"""

import torch

from tests.reported.comparing import outputs_agree

BLOCK = 1024


def reference(logits, temperature):
    return (logits / temperature).softmax(-1)


def _kernel(logits, temperature, fixed):
    assert temperature > 0
    x = logits.float()
    inverse = 1 / torch.tensor(temperature, dtype=torch.float32)
    top, total = torch.full((x.shape[0], 1), -torch.inf), torch.zeros(x.shape[0], 1)
    for block in x.split(BLOCK, -1):
        scaled = block * inverse
        new_top = torch.maximum(top, scaled.amax(-1, keepdim=True))
        shift = torch.where(new_top == -torch.inf, 0.0, new_top)
        total = total * (top - shift).exp() + (scaled - shift).exp().sum(-1, keepdim=True)
        top = new_top
    shifted = x * inverse - top if fixed else (x.double() * inverse.double() - top.double()).float()
    return (shifted.exp() / total).to(logits.dtype)


def bad(logits, temperature):
    return _kernel(logits, temperature, fixed=False)


def ok(logits, temperature):
    return _kernel(logits, temperature, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.randn(8, 2048), 1.0


def trigger():
    assert outputs_agree(reference, ok, example(), 1e-6)
    logits = torch.full((1, 4096), -20.0)
    logits[0, 7] = 42.0
    assert abs(bad(logits, 0.001).max() - 1.0013437) < 1e-6
    assert not outputs_agree(reference, bad, (logits, 0.001), 1e-4)
    assert outputs_agree(reference, ok, (logits, 0.001), 1e-6)
