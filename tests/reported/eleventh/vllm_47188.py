"""vllm-project/vllm#47188: the first stage of split-KV decoding divides the sliding window among the splits, while the
second decides which splits hold work from the whole length. It merges scratch that no split wrote when the window
leaves trailing splits empty.

Chosen: a dense cache with one key head; the scratch starts as zeros; the number of splits is an argument.
"""

import torch

from tests.reported.comparing import outputs_agree

kwargs = {"window": 64, "splits": 4}


def reference(q, k, v, lengths, window=64, splits=4):
    out = []
    for query, keys, values, n in zip(q, k, v, lengths.tolist(), strict=True):
        seen = slice(max(n - window, 0), n)
        out.append((query @ keys[seen].T * q.shape[-1] ** -0.5).softmax(-1) @ values[seen])
    return torch.stack(out)


def _busy(tokens, splits):
    """The tokens per split, and how many splits get any."""
    each = -(-tokens // splits)
    return each, -(-tokens // each)


def _kernel(q, k, v, lengths, window, splits, fixed):
    assert q.ndim == k.ndim == v.ndim == 3 and k.shape[:2] == v.shape[:2] and q.shape[2] == k.shape[2]
    assert q.dtype == k.dtype == v.dtype and len(q) == len(k) == len(lengths) > 0 and window > 0 and splits > 0
    assert ((lengths > 0) & (lengths <= k.shape[1])).all()
    out = []
    for query, keys, values, n in zip(q.float(), k.float(), v.float(), lengths.tolist(), strict=True):
        parts, lse = torch.zeros(splits, len(query), v.shape[2]), torch.zeros(splits, len(query), 1)
        each, written = _busy(min(n, window), splits)
        for i, start in enumerate(range(max(n - window, 0), n, each)):
            span = slice(start, min(start + each, n))
            scores = query * q.shape[-1] ** -0.5 @ keys[span].T
            parts[i], lse[i] = scores.softmax(-1) @ values[span], scores.logsumexp(-1, keepdim=True)
        merged = written if fixed else _busy(n, splits)[1]
        out.append((lse[:merged].softmax(0) * parts[:merged]).sum(0))
    return torch.stack(out).to(q.dtype)


def bad(q, k, v, lengths, window=64, splits=4):
    return _kernel(q, k, v, lengths, window, splits, fixed=False)


def ok(q, k, v, lengths, window=64, splits=4):
    return _kernel(q, k, v, lengths, window, splits, fixed=True)


def example():
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, n, 64).bfloat16() for n in (8, 128, 128))
    return q, k, v, torch.tensor([128, 100], dtype=torch.int32)


def trigger():
    assert outputs_agree(reference, ok, example(), 1e-2)
    args = *example(), 32, 64
    assert outputs_agree(reference, ok, args, 1e-2)
    assert not outputs_agree(reference, bad, args, 1e-2)
