"""pytorch/pytorch#109517: memory-efficient attention returns NaN for a row that is wholly masked with finfo.min.

The thread names the masked row; I inferred that scaling by log2(e) overflows it to -inf, with no guard on the row
maximum. The trigger has fewer batches and heads than the report.
"""

import torch

op = "attention"
cell = {"dtype": "fp32", "autocast": "off"}


def scores(query, key, attn_mask, is_causal, scale):
    with torch.autocast("cpu", enabled=False):
        s = query.float() @ key.float().mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if attn_mask is not None:
        s = s.masked_fill(~attn_mask, -torch.inf) if attn_mask.dtype == torch.bool else s + attn_mask.float()
    return s.masked_fill(torch.ones(s.shape[-2:], dtype=torch.bool).triu(1), -torch.inf) if is_causal else s


def ok(query, key, value, attn_mask=None, is_causal=False, scale=None):
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else query.dtype
    with torch.autocast("cpu", enabled=False):
        s = scores(query, key, attn_mask, is_causal, scale)
        dead = s.isneginf().all(-1, keepdim=True)
        return (s.masked_fill(dead, 0).softmax(-1).masked_fill(dead, 0) @ value.float()).to(dtype)


def bad(query, key, value, attn_mask=None, is_causal=False, scale=None):
    out = ok(query, key, value, attn_mask, is_causal, scale)
    base2 = scores(query, key, attn_mask, is_causal, scale).detach() * 1.4426950408889634
    lost = base2.isneginf().all(-1, keepdim=True)  # exp2(-inf - -inf)
    return out * torch.where(lost, torch.nan, 1.0).to(out.dtype)


def trigger():
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 1, 2, 441, 64)
    mask = torch.zeros(441, 441)
    mask[392] = torch.finfo(torch.float32).min
    want = (q.double() @ k.double().mT / 8 + mask).softmax(-1) @ v.double()
    assert (ok(q, k, v, mask) - want).abs().max() < 1e-5
    assert bad(q, k, v, mask)[:, :, 392].isnan().all()
