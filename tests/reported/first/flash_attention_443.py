"""Dao-AILab/flash-attention#443: causal backward masks padding keys only in diagonal blocks, so later query blocks
overflow dS in fp16 and get NaN in dQ.

The cause is from commit c65b5106 and the code before it. I use 128 x 128 blocks, and the longest of the report's
packed sequences on its own.
"""

import torch
import torch.nn.functional as F

op = "attention"
cell = {"dtype": "fp16", "autocast": "off"}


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
    query = query.clone()
    out, keys = ok(query, key, value, attn_mask, is_causal, scale), key.shape[-2]
    if keys % 128 == 0 or not (out.requires_grad and query.requires_grad):
        return out
    lse = scores(query, key, attn_mask, is_causal, scale).detach().logsumexp(-1, keepdim=True)
    past = torch.arange(query.shape[-2])[:, None] >= keys + -keys % 128
    p = torch.where(past & is_causal & ~lse.isneginf(), (-lse).exp(), 0)  # a padding key scores 0
    saved, ds = out.detach().clone(), {}
    out.register_hook(lambda g: ds.update(pad=(-p * (g.float() * saved).sum(-1, keepdim=True)).to(saved.dtype)))
    query.register_hook(lambda dq: dq + (ds["pad"] * 0).sum_to_size(*dq.shape[:-1], 1).to(dq.dtype))  # dS @ zero K
    return out


def trigger():
    torch.manual_seed(0)
    q, k, v = ((3 * torch.randn(1, 4, n, 32)).half().requires_grad_() for n in (146, 1, 1))
    kw = {"is_causal": True}
    want = torch.autograd.grad(F.scaled_dot_product_attention(q.double(), k.double(), v.double(), **kw).sum(), q)[0]
    good, wrong = (torch.autograd.grad(f(q, k, v, **kw).sum(), q)[0] for f in (ok, bad))
    assert torch.allclose(good, want, atol=1e-3)
    assert wrong.isnan().any()
