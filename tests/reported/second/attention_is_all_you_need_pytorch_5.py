"""jadore801120/attention-is-all-you-need-pytorch#5: attention sets masked scores to -inf before the softmax, which
gives NaN.

Inferred: the NaN comes from rows in which every key is masked, as padding makes them.
"""

import torch
import torch.nn.functional as F

op = "attention"
cell = {"dtype": "fp32", "autocast": "off"}


def _kernel(faulty, query, key, value, mask, is_causal, scale):
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else query.dtype
    with torch.autocast("cpu", enabled=False):
        q, k, v = query.float(), key.float(), value.float()
        s = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
        if mask is not None:
            s = s.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else s + mask.float()
        if is_causal:
            s = s.masked_fill(torch.ones(s.shape[-2:], dtype=torch.bool).triu(1), -torch.inf)
        empty = s.isneginf().all(-1, keepdim=True)
        p = s.softmax(-1) if faulty else s.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)
        return (p @ v).to(dtype)


def bad(query, key, value, attn_mask=None, is_causal=False, scale=None):
    return _kernel(True, query, key, value, attn_mask, is_causal, scale)


def ok(query, key, value, attn_mask=None, is_causal=False, scale=None):
    return _kernel(False, query, key, value, attn_mask, is_causal, scale)


def trigger():
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 2, 2, 10, 16)
    real = torch.arange(10) < torch.tensor([10, 6])[:, None, None]
    mask = real[..., None] & real[..., None, :]
    assert torch.allclose(ok(q, k, v, mask), F.scaled_dot_product_attention(q, k, v, mask), atol=1e-5)
    assert bad(q, k, v, mask).isnan().any()
