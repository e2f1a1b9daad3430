"""sgl-project/sglang#26516: the torch-native attention backend never looked at a layer's sliding window, so every query
saw its whole prefix. The fix passes a mask that keeps a query's own key and the window of keys before it.

Chosen: the extend step of one request, whose queries are the last tokens of its keys; the cache is already gathered;
grouped heads; the example is a layer with no window. Rests on the report's text alone.
"""

import torch

from tests.reported.comparing import relative_error


def reference(q, k, v, sliding_window_size=-1):
    keys, values = (t.float().repeat_interleave(q.shape[1] // k.shape[1], 1) for t in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.float(), keys) * q.shape[-1] ** -0.5
    behind = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    hidden = behind < 0
    if sliding_window_size > -1:
        hidden = hidden | (behind > sliding_window_size)
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, float("-inf")).softmax(-1), values).to(q.dtype)


def _kernel(q, k, v, sliding_window_size, fixed):
    assert len(q) <= len(k) == len(v) and q.shape[1] % k.shape[1] == 0
    prefix = len(k) - len(q)
    padded = torch.cat([q.new_zeros(prefix, *q.shape[1:]), q])  # square, so that the causal flag lines up
    operands = [t.transpose(0, 1)[None].float() for t in (padded, k, v)]
    if fixed and sliding_window_size > -1:
        options = {"attn_mask": torch.ones(len(k), len(k), dtype=torch.bool).tril().triu(-sliding_window_size)}
    else:
        options = {"is_causal": True}
    out = torch.nn.functional.scaled_dot_product_attention(*operands, enable_gqa=True, **options)
    return out[0].transpose(0, 1)[prefix:].contiguous().to(q.dtype)


def bad(q, k, v, sliding_window_size=-1):
    return _kernel(q, k, v, sliding_window_size, False)


def ok(q, k, v, sliding_window_size=-1):
    return _kernel(q, k, v, sliding_window_size, True)


def example():
    torch.manual_seed(0)
    return torch.randn(16, 4, 64).half(), torch.randn(48, 2, 64).half(), torch.randn(48, 2, 64).half()


kwargs = {"sliding_window_size": -1}


def trigger():
    args = example()
    assert relative_error(ok(*args), reference(*args)) < 2e-3
    assert relative_error(ok(*args, 8), reference(*args, 8)) < 2e-3
    assert relative_error(bad(*args, 8), reference(*args, 8)) > 0.3
