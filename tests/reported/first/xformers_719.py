"""facebookresearch/xformers#719: a cast to int16 makes attention return NaN for sequences longer than 32768.

The report does not say which value is cast; I chose the last key's index. The trigger keeps the 33728 keys but
uses few queries and a small head.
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
    keys = key.shape[-2]
    last = torch.tensor(keys - 1).to(torch.int16).item()
    if last == keys - 1:
        return ok(query, key, value, attn_mask, is_causal, scale)
    if last < 0:  # no key is in range, so the softmax is 0 / 0
        return ok(query, key, value, attn_mask, is_causal, scale) * torch.nan
    mask = None if attn_mask is None else attn_mask[..., : last + 1]
    return ok(query, key[..., : last + 1, :], value[..., : last + 1, :], mask, is_causal, scale)


def trigger():
    q, k = torch.zeros(1, 1, 4, 16), torch.zeros(1, 1, 33728, 16)
    assert not ok(q, k, k).any()
    assert bad(q, k, k).isnan().all()
    assert not bad(q, k[:, :, :32768], k[:, :, :32768]).any()
