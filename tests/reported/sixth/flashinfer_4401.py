"""flashinfer-ai/flashinfer#4401: attention uses -5e4 for minus infinity, both as the mask and as the first running
maximum of the unscaled scores. A row whose scores all lie below it comes out as zero.

Chosen: causal single prefill in NHD layout with qo_len <= kv_len, tiles of 64 keys, and no LSE output.
"""

import torch

TILE = 64


def reference(q, k, v):
    k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1).transpose(0, 1) for t in (k, v))
    visible = torch.ones(len(q), k.shape[1], dtype=torch.bool, device=q.device).tril(k.shape[1] - len(q))
    scores = (q.transpose(0, 1) * q.shape[-1] ** -0.5 @ k.mT).masked_fill(~visible, -torch.inf)
    return (scores.softmax(-1) @ v).transpose(0, 1)


def _kernel(q, k, v, fixed):
    (q_len, heads, dim), k_len = q.shape, len(k)
    assert dim in (64, 128, 256) and 0 < q_len <= k_len and k.shape == v.shape and heads % k.shape[1] == 0
    acc, scale = torch.promote_types(q.dtype, torch.float32), dim**-0.5
    floor = -torch.inf if fixed else -5e4
    queries, keys, values = (t.to(acc).repeat_interleave(heads // t.shape[1], 1).transpose(0, 1) for t in (q, k, v))
    top = queries.new_full((heads, q_len, 1), floor)
    total, out = torch.zeros_like(top), torch.zeros_like(queries)
    last = torch.arange(k_len - q_len, k_len, device=q.device)[:, None]
    for start in range(0, k_len, TILE):
        columns = torch.arange(start, min(start + TILE, k_len), device=q.device)
        scores = (queries @ keys[:, columns].mT).masked_fill(columns > last, floor)
        new_top = torch.maximum(top, scores.amax(-1, keepdim=True))
        base = new_top.clamp(min=torch.finfo(acc).min)
        decay, p = ((top - base) * scale).exp(), ((scores - base) * scale).exp()
        total, out, top = total * decay + p.sum(-1, keepdim=True), out * decay + p @ values[:, columns], new_top
    return torch.where(top == floor, 0, out / total).transpose(0, 1).contiguous().to(q.dtype)


def bad(q, k, v):
    return _kernel(q, k, v, False)


def ok(q, k, v):
    return _kernel(q, k, v, True)


def example():
    return tuple(torch.randn(shape, dtype=torch.float16) for shape in ((32, 4, 128), (128, 2, 128), (128, 2, 128)))


def trigger():
    torch.manual_seed(0)
    opposed = [torch.full((n, 4, 128), value, dtype=torch.float16) for n, value in ((1, 64), (2, -64), (2, 1))]
    for fn, args, right in ((ok, example(), True), (ok, opposed, True), (bad, opposed, False)):
        assert torch.allclose(fn(*args).double(), reference(*(a.double() for a in args)), atol=2e-3) == right
