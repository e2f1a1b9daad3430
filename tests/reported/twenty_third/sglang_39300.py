"""sgl-project/sglang#39300 (fix in #39298): the native PyTorch attention backend knew only a causal sliding window, and
applied it only to causal layers. An encoder with a window silently got full attention. The fix builds a window on both
sides for such layers.

Chosen: packed requests without a cached prefix, and a window that reaches equally far on both sides. The example is a
decoder's layer with a window. The loop over requests follows an earlier source, without windows.
Rests on the report's text alone.
"""

import torch

from tests.reported.comparing import relative_error


def reference(q, k, v, cu_seqlens, causal, window):
    """q, k and v are [tokens, heads, dim]. A query sees keys up to `window` places away, or all of them if it is -1."""
    out = torch.zeros_like(q)
    for start, end in zip(cu_seqlens[:-1].tolist(), cu_seqlens[1:].tolist(), strict=True):
        back = torch.arange(end - start)[:, None] - torch.arange(end - start)
        hidden = ((back < 0) & causal) | ((back.abs() > window) & (window >= 0))
        scores = torch.einsum("qhd,khd->hqk", q[start:end].float(), k[start:end].float()) * q.shape[2] ** -0.5
        p = scores.masked_fill(hidden, -torch.inf).softmax(-1)
        out[start:end] = torch.einsum("hqk,khd->qhd", p, v[start:end].float()).to(q.dtype)
    return out


def _kernel(q, k, v, cu_seqlens, causal, window, fixed):
    assert q.ndim == 3 and q.shape == k.shape == v.shape
    out = torch.zeros_like(q)
    for start, end in zip(cu_seqlens[:-1].tolist(), cu_seqlens[1:].tolist(), strict=True):
        mask, place = None, torch.arange(end - start)
        if window >= 0 and (causal or fixed):
            mask = (place <= place[:, None] + (0 if causal else window)) & (place >= place[:, None] - window)
        request = (t[start:end].transpose(0, 1)[None].float() for t in (q, k, v))
        result = torch.nn.functional.scaled_dot_product_attention(*request, mask, is_causal=causal and mask is None)
        out[start:end] = result[0].transpose(0, 1).to(q.dtype)
    return out


def bad(q, k, v, cu_seqlens, causal, window):
    return _kernel(q, k, v, cu_seqlens, causal, window, False)


def ok(q, k, v, cu_seqlens, causal, window):
    return _kernel(q, k, v, cu_seqlens, causal, window, True)


def example():
    torch.manual_seed(0)
    q, k, v = (torch.randn(96, 4, 32).bfloat16() for _ in range(3))
    return q, k, v, torch.tensor([0, 40, 96], dtype=torch.int32), True, 16


def trigger():
    encoder = (*example()[:4], False, 16)
    for args in (example(), encoder):
        assert relative_error(ok(*args), reference(*args)) < 0.01
    assert relative_error(bad(*encoder), reference(*encoder)) > 0.05
