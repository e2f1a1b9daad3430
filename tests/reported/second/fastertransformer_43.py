"""NVIDIA/FasterTransformer#43: attention's softmax does not subtract the row's maximum, so large scores overflow to
NaN.

Chosen: fp32, and activations large enough to give scores above 89, in place of the reporter's pretrained model.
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
        s = s.masked_fill(empty, 0)
        p = s.exp() / s.exp().sum(-1, keepdim=True) if faulty else s.softmax(-1)
        p = p.masked_fill(empty, 0)
        return (p @ v).to(dtype)


def bad(query, key, value, attn_mask=None, is_causal=False, scale=None):
    return _kernel(True, query, key, value, attn_mask, is_causal, scale)


def ok(query, key, value, attn_mask=None, is_causal=False, scale=None):
    return _kernel(False, query, key, value, attn_mask, is_causal, scale)


def trigger():
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 1, 2, 32, 64)
    q, k = 6 * q, 6 * k
    want = F.scaled_dot_product_attention(q.double(), k.double(), v.double()).float()
    assert torch.allclose(ok(q, k, v), want, atol=1e-3)
    assert bad(q, k, v).isnan().any()
