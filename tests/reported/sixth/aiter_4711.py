"""ROCm/aiter#4711: in multi-token MLA decode, a KV split can lie wholly past an early query's causal bound. Its
partial output is 0 / 0, and the reduction gives it zero weight without clearing it, so the output is NaN.

Chosen: a dense cache of one length for the batch instead of pages; a latent width of 512; blocks of 64 tokens;
fp32 partial outputs.
"""

import torch

BLOCK, LATENT = 64, 512


def reference(q, kv):
    q_len, length = q.shape[1], kv.shape[1]
    visible = torch.ones(q_len, length, dtype=torch.bool, device=q.device).tril(length - q_len)
    scores = torch.einsum("bqhd,bsd->bqhs", q * q.shape[-1] ** -0.5, kv).masked_fill(~visible[:, None], -torch.inf)
    return torch.einsum("bqhs,bsd->bqhd", scores.softmax(-1), kv[..., :LATENT])


def _kernel(q, kv, fixed):
    (batch, q_len, _, dim), length = q.shape, kv.shape[1]
    assert dim == LATENT + 64 and kv.shape == (batch, length, dim) and batch > 0 and 0 < q_len <= length
    acc = torch.promote_types(q.dtype, torch.float32)
    queries, cache = q.to(acc) * dim**-0.5, kv.to(acc)
    splits = max(1, 256 // (batch * q_len))
    starts = list(range(0, length, max(BLOCK, length // splits)))[:splits]
    last = torch.arange(length - q_len, length, device=q.device)[:, None, None]
    partials, lses = [], []
    for start, stop in zip(starts, [*starts[1:], length]):
        scores = torch.einsum("bqhd,bsd->bqhs", queries, cache[:, start:stop])
        scores = scores.masked_fill(torch.arange(start, stop, device=q.device) > last, -torch.inf)
        top = scores.amax(-1, keepdim=True)
        p = torch.where(top == -torch.inf, 0, (scores - top).exp())
        total = p.sum(-1, keepdim=True)
        partials.append(torch.einsum("bqhs,bsd->bqhd", p, cache[:, start:stop, :LATENT]) / total)
        lses.append(top + total.log())
    partial, lse = torch.stack(partials), torch.stack(lses)
    weight = torch.where(lse == -torch.inf, 0, (lse - lse.amax(0)).exp())
    if fixed:
        partial = torch.where(lse == -torch.inf, 0, partial)
    return ((weight * partial).sum(0) / weight.sum(0)).to(q.dtype)


def bad(q, kv):
    return _kernel(q, kv, False)


def ok(q, kv):
    return _kernel(q, kv, True)


def example():
    return torch.randn(2, 2, 16, 576, dtype=torch.bfloat16), torch.randn(2, 256, 576, dtype=torch.bfloat16)


def trigger():
    torch.manual_seed(0)
    short_tail = torch.randn(1, 8, 16, 576).bfloat16(), torch.randn(1, 260, 576).bfloat16()
    for fn, (q, kv), right in ((ok, example(), True), (ok, short_tail, True), (bad, short_tail, False)):
        assert torch.allclose(fn(q, kv).double(), reference(q.double(), kv.double()), atol=1e-3, rtol=1e-2) == right
