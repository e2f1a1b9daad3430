"""vllm-project/vllm#48366: the XPU sparse MLA kernel returned NaN for a query whose first 16 indices were all padding,
even when valid keys came later. The running maximum and the whole first tile were both minus infinity, so the rescaling
factor was exp(-inf + inf), and no later tile could repair the accumulators.

Chosen: rests on the report's text alone. Only the attention output is returned. The real fix masks with -1e30; the twin
subtracts zero while the maximum is still minus infinity, which also holds for logits below that constant.
"""

import torch

from tests.reported.comparing import is_near

BLOCK_N = 16


def reference(q, kv, indices, sm_scale, d_v):
    valid = (indices >= 0) & (indices < kv.shape[0])
    keys = kv.float()[indices.long().clamp(0, kv.shape[0] - 1)].masked_fill(~valid[..., None], 0)
    logits = (q.float() @ keys.mT * sm_scale).masked_fill(~valid[:, None], float("-inf"))
    out = logits.softmax(-1) @ keys[..., :d_v]
    return out.masked_fill(~valid.any(-1)[:, None, None], 0).to(q.dtype)


def _attend(q, kv, indices, sm_scale, d_v, fixed):
    assert q.dim() == 3 and kv.dim() == 2 and indices.dim() == 2
    assert q.dtype == kv.dtype and q.dtype in (torch.float16, torch.bfloat16, torch.float32)
    assert indices.dtype in (torch.int32, torch.int64) and indices.shape[0] == q.shape[0]
    assert kv.shape[0] > 0 and q.shape[2] == kv.shape[1] and 0 < d_v <= kv.shape[1]
    top = torch.full((*q.shape[:2], 1), float("-inf"))
    total = torch.zeros_like(top)
    acc = torch.zeros(*q.shape[:2], d_v)
    seen = torch.zeros(q.shape[0], dtype=torch.bool)
    for start in range(0, indices.shape[1], BLOCK_N):
        rows = indices[:, start : start + BLOCK_N].long()
        valid = (rows >= 0) & (rows < kv.shape[0])
        keys = torch.where(valid[..., None], kv[rows * valid].float(), 0)
        logits = torch.where(valid[:, None], q.float() @ keys.mT * sm_scale, float("-inf"))
        new_top = torch.maximum(top, logits.amax(-1, keepdim=True))
        shift = new_top.masked_fill(new_top.isneginf(), 0) if fixed else new_top
        rescale, p = (top - shift).exp(), (logits - shift).exp()
        acc = acc * rescale + p @ keys[..., :d_v]
        total = total * rescale + p.sum(-1, keepdim=True)
        top = new_top
        seen |= valid.any(-1)
    if fixed:
        total = torch.where(seen[:, None, None], total, 1)
    return (acc / total).to(q.dtype)


def bad(q, kv, indices, sm_scale, d_v):
    return _attend(q, kv, indices, sm_scale, d_v, False)


def ok(q, kv, indices, sm_scale, d_v):
    return _attend(q, kv, indices, sm_scale, d_v, True)


def example():
    torch.manual_seed(0)
    q, kv = torch.randn(4, 8, 576, dtype=torch.bfloat16), torch.randn(128, 576, dtype=torch.bfloat16)
    indices = torch.full((4, 64), -1, dtype=torch.int32)
    for row, count in enumerate((64, 40, 23, 50)):
        indices[row, :count] = torch.randperm(128)[:count]
    return q, kv, indices, 576**-0.5, 512


def trigger():
    q, kv, indices, scale, d_v = args = example()
    assert is_near(ok(*args), reference(*args), 1e-2)
    leading = (q, kv, indices.flip(-1), scale, d_v)
    assert is_near(ok(*leading), reference(*leading), 1e-2)
    assert not is_near(bad(*leading), reference(*leading), 1e-2)
