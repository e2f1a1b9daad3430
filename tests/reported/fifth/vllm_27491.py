"""vllm-project/vllm#27491: merging two partial attention results subtracts the larger log-sum-exp from both.
A query with no keys in either part has -inf twice, and its output and log-sum-exp become NaN.

Chosen: such a query gets zeros and -inf (the fix copies the prefix, which it expects to hold just that).
"""

import torch


def reference(prefix, prefix_lse, suffix, suffix_lse):
    both = torch.stack([prefix_lse, suffix_lse])
    both = both.masked_fill(both.isinf(), -torch.inf)
    weight = both.softmax(0).masked_fill(both.isinf(), 0).transpose(1, 2)[..., None]
    return (weight[0] * prefix + weight[1] * suffix).to(prefix.dtype), both.logsumexp(0)


def _merge(prefix, prefix_lse, suffix, suffix_lse, fixed):
    tokens, heads, size = prefix.shape
    assert prefix.dtype == suffix.dtype and prefix.dtype in (torch.float16, torch.bfloat16, torch.float32)
    assert prefix_lse.dtype == suffix_lse.dtype == torch.float32
    assert suffix.shape == prefix.shape and prefix_lse.shape == suffix_lse.shape == (heads, tokens)
    assert size % (16 // prefix.element_size()) == 0, "heads are loaded in packs of 16 bytes"
    # Some attention kernels mark an empty part with +inf.
    a, b = (lse.masked_fill(lse.isinf(), -torch.inf) for lse in (prefix_lse, suffix_lse))
    top = torch.maximum(a, b)
    ea, eb = (a - top).exp(), (b - top).exp()
    total = ea + eb
    out = prefix.float() * (ea / total).T[..., None] + suffix.float() * (eb / total).T[..., None]
    lse = total.log() + top
    if fixed:
        out = out.masked_fill(top.isinf().T[..., None], 0)
        lse = torch.where(top.isinf(), top, lse)
    return out.to(prefix.dtype), lse


def bad(prefix, prefix_lse, suffix, suffix_lse):
    return _merge(prefix, prefix_lse, suffix, suffix_lse, False)


def ok(prefix, prefix_lse, suffix, suffix_lse):
    return _merge(prefix, prefix_lse, suffix, suffix_lse, True)


def example():
    prefix, suffix = (torch.randn(32, 8, 64, dtype=torch.float16) for _ in range(2))
    return prefix, torch.randn(8, 32), suffix, torch.randn(8, 32)


def trigger():
    def right(kernel, args):
        pairs = zip(kernel(*args), reference(*(a.double() for a in args)))
        return all(torch.allclose(got.double(), want, rtol=2e-3, atol=1e-4) for got, want in pairs)

    torch.manual_seed(0)
    args = prefix, prefix_lse, suffix, suffix_lse = example()
    assert right(ok, args)
    prefix[3] = suffix[3] = 0
    prefix_lse[:, 3] = suffix_lse[:, 3] = -torch.inf
    assert right(ok, args) and not right(bad, args)
