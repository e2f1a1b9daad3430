"""vllm-project/vllm#15492: FlashAttention 2 marks a query that saw no keys with a log-sum-exp of +inf, where
FlashAttention 3 uses -inf. The kernel that merges two partial attention results knew only -inf, so an empty context
under version 2 became the maximum and the merged row was NaN. The fix reads +inf as -inf.

Chosen: bf16 outputs with fp32 log-sum-exps; a row that is empty on both sides merges to zero in both twins.
Rests on the report's text alone.
"""

import torch

from tests.reported.comparing import relative_error


def reference(prefix, prefix_lse, suffix, suffix_lse):
    """Outputs are [tokens, heads, dim], log-sum-exps [heads, tokens]. Either infinity marks an empty side."""
    lse = torch.stack([prefix_lse, suffix_lse]).float()
    empty = lse.isinf()
    weights = lse.masked_fill(empty, -torch.inf).softmax(0).masked_fill(empty, 0).mT[..., None]
    return (weights[0] * prefix.float() + weights[1] * suffix.float()).to(prefix.dtype)


def _kernel(prefix, prefix_lse, suffix, suffix_lse, fixed):
    tokens, heads, _ = prefix.shape
    assert suffix.shape == prefix.shape and suffix.dtype == prefix.dtype
    assert prefix_lse.shape == suffix_lse.shape == (heads, tokens)
    a, b = prefix_lse.float().T[..., None], suffix_lse.float().T[..., None]
    if fixed:
        a, b = a.masked_fill(a == torch.inf, -torch.inf), b.masked_fill(b == torch.inf, -torch.inf)
    top = torch.maximum(a, b)
    top = top.masked_fill(top == -torch.inf, 0)
    a, b = (a - top).exp(), (b - top).exp()
    total = (a + b).clamp(min=1)
    return (prefix.float() * (a / total) + suffix.float() * (b / total)).to(prefix.dtype)


def bad(prefix, prefix_lse, suffix, suffix_lse):
    return _kernel(prefix, prefix_lse, suffix, suffix_lse, False)


def ok(prefix, prefix_lse, suffix, suffix_lse):
    return _kernel(prefix, prefix_lse, suffix, suffix_lse, True)


def example():
    torch.manual_seed(0)
    prefix, suffix = (torch.randn(32, 8, 64).bfloat16() for _ in range(2))
    return prefix, torch.randn(8, 32), suffix, torch.randn(8, 32)


def trigger():
    no_context = example()
    no_context[0][:4], no_context[1][:, :4] = 0, torch.inf
    for args in (example(), no_context):
        assert relative_error(ok(*args), reference(*args)) < 0.01
    assert bad(*no_context)[:4].isnan().all()
