"""jax-ml/jax#24491: the Pallas attention kernel is wrong when the queries and keys differ in length, as it takes the
query length for both.

Inferred from the symptom and the fix's title: the loop over keys ends at the query length. Chosen: reads past the
last key give zeros; fp16; short sequences in the trigger.
"""

import torch
import torch.nn.functional as F

op = "attention"
cell = {"dtype": "fp16", "autocast": "off"}


def _kernel(faulty, query, key, value, mask, is_causal, scale):
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else query.dtype
    with torch.autocast("cpu", enabled=False):
        q, k, v = query.float(), key.float(), value.float()
        extra = q.shape[-2] - k.shape[-2] if faulty else 0
        s = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
        if mask is not None:
            s = s.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else s + mask.float()
        if is_causal:
            s = s.masked_fill(torch.ones(s.shape[-2:], dtype=torch.bool).triu(1), -torch.inf)
        if extra:
            s, v = F.pad(s, (0, extra)), F.pad(v, (0, 0, 0, extra))
            if is_causal:
                s = s.masked_fill(torch.ones(s.shape[-2:], dtype=torch.bool).triu(1), -torch.inf)
        empty = s.isneginf().all(-1, keepdim=True)
        p = s.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)
        return (p @ v).to(dtype)


def bad(query, key, value, attn_mask=None, is_causal=False, scale=None):
    return _kernel(True, query, key, value, attn_mask, is_causal, scale)


def ok(query, key, value, attn_mask=None, is_causal=False, scale=None):
    return _kernel(False, query, key, value, attn_mask, is_causal, scale)


def trigger():
    torch.manual_seed(0)
    k, v = torch.randn(2, 1, 2, 256, 64).half()
    for length, wrong in (128, True), (256, False):
        q = torch.randn(1, 2, length, 64).half()
        want = F.scaled_dot_product_attention(q.double(), k.double(), v.double())
        assert (ok(q, k, v) - want).abs().max() < 1e-3
        assert ((bad(q, k, v) - want).abs().max() > 1e-2) == wrong
