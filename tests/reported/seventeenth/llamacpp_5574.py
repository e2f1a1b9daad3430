"""ggml-org/llama.cpp#5574: the CUDA softmax returned NaN for models that do not use ALiBi. It always added the slope
times the position of each column, counting on a slope of zero to switch the term off, but the unused positions can hold
NaN and zero times NaN is NaN.

Chosen: rests on the report's text alone. The positions are an ordinary argument, and the trigger puts a NaN in them to
stand for a buffer that nobody filled. The example is the common call, with a causal mask and ALiBi switched off.
"""

import torch

from tests.reported.comparing import is_near


def _slopes(heads, max_bias):
    lower = 1 << (heads.bit_length() - 1)
    powers = [h + 1 if h < lower else h - lower + 0.5 for h in range(heads)]
    return torch.tensor([2 ** (-max_bias * p / lower) for p in powers])[:, None, None]


def reference(x, mask, pos, scale=1.0, max_bias=0.0):
    logits = x * scale + mask
    if max_bias > 0:
        logits = logits + _slopes(x.shape[0], max_bias) * pos
    return logits.softmax(-1)


def _soft_max(x, mask, pos, scale, max_bias, fixed):
    assert x.dtype == mask.dtype == pos.dtype == torch.float32
    assert x.dim() == 3 and x.numel() > 0 and mask.shape == x.shape[1:] and pos.shape == x.shape[2:]
    assert x.is_contiguous() and mask.is_contiguous()
    slope = _slopes(x.shape[0], max_bias) if max_bias > 0 else 0.0
    values = x * scale + mask
    if max_bias > 0 or not fixed:
        values = values + slope * pos
    weights = (values - values.amax(-1, keepdim=True)).exp()
    return weights / weights.sum(-1, keepdim=True)


def bad(x, mask, pos, scale=1.0, max_bias=0.0):
    return _soft_max(x, mask, pos, scale, max_bias, False)


def ok(x, mask, pos, scale=1.0, max_bias=0.0):
    return _soft_max(x, mask, pos, scale, max_bias, True)


kwargs = {"scale": 0.125, "max_bias": 0.0}


def example():
    torch.manual_seed(0)
    return torch.randn(4, 32, 32), torch.full((32, 32), float("-inf")).triu(1), torch.arange(32.0)


def trigger():
    x, mask, pos = args = example()
    stale = (x, mask, pos.index_fill(0, torch.tensor([5]), float("nan")))
    for case in (args, stale):
        assert is_near(ok(*case, **kwargs), reference(*case, **kwargs), 1e-6)
    assert is_near(ok(*args, max_bias=8.0), reference(*args, max_bias=8.0), 1e-6)
    assert bad(*stale, **kwargs).isnan().all()
