"""flashinfer-ai/flashinfer#1178: online softmax subtracts each block's own maximum. A block that is all -inf, as
after a top-k mask on a large vocabulary, gives NaN, which spreads to the whole row.

Chosen: the single-kernel path with 1024 threads, and temperature 1.
"""

import math

import torch

from tests.reported.comparing import output_error


def reference(logits):
    return logits.softmax(-1)


def _kernel(logits, fixed):
    assert logits.ndim == 2 and logits.shape[1] > 0
    x = logits.float()
    peak, total = torch.full((len(x), 1), -torch.inf), torch.zeros(len(x), 1)
    for block in x.split(1024 * math.gcd(4, x.shape[1]), 1):
        block_peak = block.amax(1, keepdim=True)
        block_total = (block - block_peak).exp().sum(1, keepdim=True)
        new_peak = torch.maximum(peak, block_peak)
        new_total = total * (peak - new_peak).exp() + block_total * (block_peak - new_peak).exp()
        total = torch.where(block_peak.isneginf(), total, new_total) if fixed else new_total
        peak = new_peak
    return ((x - peak).exp() / total).to(logits.dtype)


def bad(logits):
    return _kernel(logits, fixed=False)


def ok(logits):
    return _kernel(logits, fixed=True)


def example():
    torch.manual_seed(0)
    return (torch.randn(4, 32000),)


def trigger():
    (x,) = example()
    assert output_error(reference, ok, (x,)) < 1e-5
    assert output_error(reference, bad, (x,)) < 1e-5
    x = x.masked_fill(x < x.topk(5).values[:, -1:], -torch.inf)
    assert output_error(reference, ok, (x,)) < 1e-5
    assert bad(x).isnan().any()
