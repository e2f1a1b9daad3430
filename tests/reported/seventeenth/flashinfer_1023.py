"""flashinfer-ai/flashinfer#1023: paged prefill ignored the calibration scales of an fp8 cache when it was called
through the entry point that also returns the log-sum-exp. That entry point passed k_scale and v_scale by position, so
they fell into the launcher's catch-all for extra kernel arguments and the named parameters stayed None.

Chosen: rests on the report's text alone, which quotes the faulty call and its correction. One causal request, and a
natural logarithm for the log-sum-exp. The example uses a half-precision cache, which needs no scales.
"""

import torch

from tests.reported.comparing import is_near


def reference(q, k_cache, v_cache, pages, kv_len, k_scale=None, v_scale=None):
    group = q.shape[1] // k_cache.shape[2]
    k, v = (c.float()[pages.long()].flatten(0, 1)[:kv_len].repeat_interleave(group, 1) for c in (k_cache, v_cache))
    k = k if k_scale is None else k * k_scale
    v = v if v_scale is None else v * v_scale
    logits = torch.einsum("qhd,khd->hqk", q.float(), k) * q.shape[2] ** -0.5
    future = torch.arange(kv_len) > torch.arange(len(q))[:, None] + kv_len - len(q)
    logits = logits.masked_fill(future, float("-inf"))
    return torch.einsum("hqk,khd->qhd", logits.softmax(-1), v).to(q.dtype), logits.logsumexp(-1).T


def _run(q, cache, *extra_kernel_args, k_scale=None, v_scale=None):
    k_cache, v_cache, pages, kv_len = cache
    assert q.dim() == 3 and k_cache.dim() == 4 and k_cache.shape == v_cache.shape and pages.dim() == 1
    assert q.numel() > 0 and k_cache.numel() > 0 and q.dtype in (torch.float16, torch.bfloat16, torch.float32)
    _, page_size, kv_heads, dim = k_cache.shape
    assert q.shape[2] == dim and q.shape[1] % kv_heads == 0 and len(q) <= kv_len <= len(pages) * page_size
    token = torch.arange(kv_len)
    page, kv_head = pages.long()[token // page_size], torch.arange(q.shape[1]) // (q.shape[1] // kv_heads)
    k, v = (c.float()[page, token % page_size][:, kv_head].transpose(0, 1) for c in (k_cache, v_cache))
    sm_scale = dim**-0.5 * (1.0 if k_scale is None else k_scale)
    logits = q.float().transpose(0, 1) @ k.mT * sm_scale
    logits = logits.masked_fill(token > torch.arange(kv_len - len(q), kv_len)[:, None], float("-inf"))
    out = logits.softmax(-1) @ v * (1.0 if v_scale is None else v_scale)
    return out.transpose(0, 1).to(q.dtype), logits.logsumexp(-1).T


def bad(q, k_cache, v_cache, pages, kv_len, k_scale=None, v_scale=None):
    return _run(q, (k_cache, v_cache, pages, kv_len), k_scale, v_scale)


def ok(q, k_cache, v_cache, pages, kv_len, k_scale=None, v_scale=None):
    assert ((pages >= 0) & (pages < len(k_cache))).all()
    return _run(q, (k_cache, v_cache, pages, kv_len), k_scale=k_scale, v_scale=v_scale)


def example():
    torch.manual_seed(0)
    k_cache, v_cache = (torch.randn(6, 16, 2, 64, dtype=torch.float16) for _ in range(2))
    return torch.randn(17, 4, 64, dtype=torch.float16), k_cache, v_cache, torch.randperm(6)[:4].int(), 54


def trigger():
    q, k_cache, v_cache, pages, kv_len = args = example()
    scale = 0.011
    k8, v8 = ((c.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn) for c in (k_cache, v_cache))
    calibrated = (q, k8, v8, pages, kv_len, scale, scale)
    for case in (args, calibrated):
        assert all(is_near(a, b, 2e-3) for a, b in zip(ok(*case), reference(*case)))
    assert not is_near(bad(*calibrated)[0], reference(*calibrated)[0], 0.1)
