"""vllm-project/vllm#39148: the Triton merge of two partial attention results subtracts the larger log-sum-exp from
both. When neither part saw a key, both are -inf, the difference is NaN, and so is the output, which should be zero.

Chosen: only the output is returned; +inf also marks an empty part; the fix tests for the empty case, where the report
floors the maximum and pads the denominator.
"""

import torch

from tests.reported.comparing import outputs_agree


def reference(prefix, prefix_lse, suffix, suffix_lse):
    lse = torch.stack([prefix_lse.T, suffix_lse.T])[..., None]
    weights = lse.masked_fill(lse.isinf(), -torch.inf).softmax(0).masked_fill(lse.isinf().all(0), 0)
    return (weights[0] * prefix + weights[1] * suffix).to(prefix.dtype)


def _kernel(prefix, prefix_lse, suffix, suffix_lse, fixed):
    assert prefix.ndim == 3 and prefix.shape == suffix.shape and prefix.dtype == suffix.dtype
    assert prefix_lse.shape == suffix_lse.shape == (prefix.shape[1], prefix.shape[0])
    a, b = (lse.float().masked_fill(lse == torch.inf, -torch.inf).T[..., None] for lse in (prefix_lse, suffix_lse))
    top = torch.maximum(a, b)
    if fixed:
        top = top.masked_fill(top == -torch.inf, 0)
    a, b = (a - top).exp(), (b - top).exp()
    total = (a + b).masked_fill(a + b == 0, 1) if fixed else a + b
    return (prefix.float() * (a / total) + suffix.float() * (b / total)).to(prefix.dtype)


def bad(prefix, prefix_lse, suffix, suffix_lse):
    return _kernel(prefix, prefix_lse, suffix, suffix_lse, fixed=False)


def ok(prefix, prefix_lse, suffix, suffix_lse):
    return _kernel(prefix, prefix_lse, suffix, suffix_lse, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.randn(16, 4, 64).half(), torch.randn(4, 16), torch.randn(16, 4, 64).half(), torch.randn(4, 16)


def trigger():
    assert outputs_agree(reference, ok, example(), 2e-3)
    args = example()
    args[1][:, ::4] = args[3][:, ::4] = -torch.inf
    assert outputs_agree(reference, ok, args, 2e-3)
    assert not outputs_agree(reference, bad, args, 2e-3)
