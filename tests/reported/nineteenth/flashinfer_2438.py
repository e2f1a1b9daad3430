"""flashinfer-ai/flashinfer#2438: sampling from logits adds Gumbel noise made from uniform draws, and the generator can
return exactly one. A tiny additive guard turned that draw into noise of about 46, which let a very unlikely token win.
The fix scales the draws to just below one, which bounds the noise near 16.

Chosen: the uniform draws, which the real kernel makes from a seed, are an argument, so that the result is a function
of the inputs.
"""

import math

import torch

BLOCK = 1024
BELOW_ONE = 1 - torch.finfo(torch.float32).eps


def reference(logits, uniform):
    noise = -torch.log(-torch.log((uniform.float() * BELOW_ONE).double()))
    return (logits.double() + noise).argmax(-1).int()


def _kernel(logits, uniform, fixed):
    assert logits.dim() == 2 and logits.shape == uniform.shape
    best, token = torch.full((len(logits),), float("-inf")), torch.zeros(len(logits), dtype=torch.long)
    for i, (x, u) in enumerate(zip(logits.float().split(BLOCK, 1), uniform.float().split(BLOCK, 1))):
        inner = -torch.log2(u * BELOW_ONE) if fixed else 1e-20 - torch.log2(u + 1e-20)
        top, at = (x - math.log(2) * torch.log2(inner)).max(-1)
        best, token = torch.maximum(best, top), torch.where(top > best, at + i * BLOCK, token)
    return token.int()


def bad(logits, uniform):
    return _kernel(logits, uniform, False)


def ok(logits, uniform):
    return _kernel(logits, uniform, True)


def example():
    torch.manual_seed(0)
    return torch.randn(19, 2000), 1 - torch.rand(19, 2000)


def trigger():
    assert torch.equal(ok(*example()), reference(*example()))
    logits, uniform = example()
    logits[3, 1500], uniform[3, 1500] = -25.0, 1.0
    assert torch.equal(ok(logits, uniform), reference(logits, uniform))
    assert bad(logits, uniform)[3] == 1500 != reference(logits, uniform)[3]
