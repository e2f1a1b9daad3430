"""flashinfer-ai/flashinfer#135: single-request prefill caps the number of KV chunks at the KV length over 128, rounded
down, and then divides by that number. With a short KV it is zero.

Chosen: no causal mask; room for 216 thread blocks of 64 query rows; in both twins that room allows at least one chunk;
the host's division by zero is a ZeroDivisionError.
"""

import torch

from tests.reported.comparing import outputs_agree

BLOCKS, ROWS = 216, 64


def reference(q, k, v):
    k, v = (a.repeat_interleave(q.shape[1] // k.shape[1], 1) for a in (k, v))
    p = (torch.einsum("qhd,khd->hqk", q, k) * q.shape[-1] ** -0.5).softmax(-1)
    return torch.einsum("hqk,khd->qhd", p, v)


def _ceil(a, b):
    return -(-a // b)


def _kernel(q, k, v, fixed):
    assert q.ndim == k.ndim == 3 and k.shape == v.shape and q.numel() > 0 and k.numel() > 0
    assert q.shape[2] == k.shape[2] and q.shape[1] % k.shape[1] == 0
    group, kv_len = q.shape[1] // k.shape[1], len(k)
    room = max(BLOCKS // (k.shape[1] * _ceil(len(q) * group, ROWS)), 1)
    size = max(_ceil(kv_len, room), 256) if fixed else _ceil(kv_len, min(room, kv_len // 128))
    queries = q.float().transpose(0, 1) * q.shape[-1] ** -0.5
    k, v = (a.float().repeat_interleave(group, 1).transpose(0, 1) for a in (k, v))
    tops, sums, parts = [], [], []
    for kc, vc in zip(k.split(size, 1), v.split(size, 1), strict=True):
        scores = queries @ kc.mT
        tops.append(scores.amax(-1, keepdim=True))
        p = (scores - tops[-1]).exp()
        sums.append(p.sum(-1, keepdim=True))
        parts.append(p @ vc)
    share = torch.stack(tops).softmax(0)
    out = (share * torch.stack(parts)).sum(0) / (share * torch.stack(sums)).sum(0)
    return out.transpose(0, 1).to(q.dtype)


def bad(q, k, v):
    return _kernel(q, k, v, fixed=False)


def ok(q, k, v):
    return _kernel(q, k, v, fixed=True)


def example():
    torch.manual_seed(0)
    return tuple(torch.randn(length, 4, 64).half() for length in (32, 512, 512))


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 2e-3)


def _crashes(kernel, args):
    try:
        kernel(*args)
    except ZeroDivisionError:
        return True
    return False


def trigger():
    assert _right(ok, example())
    args = tuple(torch.randn(length, 4, 64).half() for length in (17, 54, 54))
    assert _right(ok, args)
    assert _crashes(bad, args)
