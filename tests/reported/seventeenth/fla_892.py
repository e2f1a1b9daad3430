"""fla-org/flash-linear-attention#892: the chunked gated delta rule left rows of its output and gradients uninitialised
when the packed tensors were longer than cu_seqlens[-1], as they are after padding for sequence parallelism. The buffers
were allocated empty and the kernels store only inside sequences, so stale NaNs reached the weight gradients of the
projections.

Chosen: rests on the report's text alone; the pull request was closed, and its thread debates whether such padding is
within the contract. NaN stands for recycled memory. Each sequence is computed by the recurrence, without initial or
final states, and its gradients by recomputation.
"""

import torch

from tests.reported.comparing import is_near, with_gradients


def _sequence(q, k, v, g, beta):
    """The recurrence over one sequence, on fp32 tensors shaped [time, heads, ...]."""
    state, outputs = q.new_zeros(q.shape[1], q.shape[2], v.shape[2]), []
    for t in range(len(q)):
        state = state * g[t].exp()[:, None, None]
        update = beta[t][:, None] * (v[t] - (k[t][..., None] * state).sum(1))
        state = state + k[t][..., None] * update[:, None]
        outputs.append((q[t][..., None] * state).sum(1) * q.shape[2] ** -0.5)
    return torch.stack(outputs)


def _spans(cu_seqlens):
    edges = cu_seqlens.tolist()
    return [slice(a, b) for a, b in zip(edges, edges[1:]) if b > a]


def reference(q, k, v, g, beta, cu_seqlens):
    out = torch.zeros(v.shape)
    for span in _spans(cu_seqlens):
        out[0, span] = _sequence(*(t[0, span].float() for t in (q, k, v, g, beta)))
    return out.to(v.dtype)


class _GatedDeltaRule(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, g, beta, cu_seqlens, fill):
        if q.shape[0] != 1:
            raise ValueError("packed sequences need a batch of one")
        ctx.save_for_backward(q, k, v, g, beta)
        ctx.spans, ctx.fill = _spans(cu_seqlens), fill
        out = v.new_full(v.shape, fill)
        for span in ctx.spans:
            out[0, span] = _sequence(*(t[0, span].float() for t in (q, k, v, g, beta)))
        return out

    @staticmethod
    def backward(ctx, d_out):
        inputs = ctx.saved_tensors
        grads = [t.new_full(t.shape, ctx.fill) for t in inputs]
        for span in ctx.spans:
            with torch.enable_grad():
                pieces = [t[0, span].detach().float().requires_grad_() for t in inputs]
                parts = torch.autograd.grad(_sequence(*pieces), pieces, d_out[0, span].float())
            for grad, part in zip(grads, parts):
                grad[0, span] = part
        return (*grads, None, None)


def bad(q, k, v, g, beta, cu_seqlens):
    return _GatedDeltaRule.apply(q, k, v, g, beta, cu_seqlens, float("nan"))


def ok(q, k, v, g, beta, cu_seqlens):
    assert q.dim() == v.dim() == 4 and q.shape == k.shape and q.shape[:3] == v.shape[:3] == g.shape == beta.shape
    assert q.numel() > 0 and all(t.is_floating_point() for t in (q, k, v, g, beta))
    assert cu_seqlens.dim() == 1 and len(cu_seqlens) > 1 and not cu_seqlens.is_floating_point()
    assert cu_seqlens[0] == 0 and (cu_seqlens.diff() >= 0).all() and 0 < cu_seqlens[-1] <= q.shape[1]
    return _GatedDeltaRule.apply(q, k, v, g, beta, cu_seqlens, 0.0)


def example():
    torch.manual_seed(0)
    q, k = (torch.nn.functional.normalize(torch.randn(1, 48, 2, 32), dim=-1).bfloat16() for _ in range(2))
    v = torch.randn(1, 48, 2, 32, dtype=torch.bfloat16)
    g = torch.nn.functional.logsigmoid(torch.rand(1, 48, 2))
    beta = torch.rand(1, 48, 2).sigmoid().bfloat16()
    return (*(t.requires_grad_() for t in (q, k, v, g, beta)), torch.tensor([0, 15, 32, 48], dtype=torch.int32))


def trigger():
    args = example()
    padded = (*args[:5], torch.tensor([0, 15, 32, 43], dtype=torch.int32))
    for case in (args, padded):
        assert all(is_near(a, b, 1e-2) for a, b in zip(with_gradients(ok, case), with_gradients(reference, case)))
    assert all(t.isnan().any() for t in with_gradients(bad, padded))
