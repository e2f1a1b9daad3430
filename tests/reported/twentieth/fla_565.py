"""fla-org/flash-linear-attention#565: the selection branch of native sparse attention took the sequence length from the
keys, so in cached decoding its output was as long as the cache and not as long as the queries.

Chosen: forward only; the fixed twin also puts the queries at the end of the keys, which the linked issue says is
needed; queries and indices past their end read as zero; a block listed twice counts once; a query that sees no key
gives zero. Rests on the report's text alone.
"""

import torch
import torch.nn.functional as F

from tests.reported.comparing import relative_error


def reference(q, k, v, block_indices, block_size=16):
    group, keys = q.shape[2] // k.shape[2], torch.arange(k.shape[1])
    chosen = (block_indices[..., None] == keys // block_size).any(-2)
    visible = (chosen & (keys <= keys[-q.shape[1] :, None, None])).repeat_interleave(group, 2)
    scores = torch.einsum("bthd,bshd->bths", q.float(), k.float().repeat_interleave(group, 2)) * q.shape[-1] ** -0.5
    weights = scores.masked_fill(~visible, -torch.inf).softmax(-1).masked_fill(~visible, 0)
    return torch.einsum("bths,bshd->bthd", weights, v.float().repeat_interleave(group, 2)).to(q.dtype)


def _kernel(q, k, v, block_indices, block_size, fixed):
    assert q.shape[2] % k.shape[2] == 0 and q.shape[1] <= k.shape[1]
    assert block_indices.shape[:3] == (*q.shape[:2], k.shape[2])
    length = q.shape[1] if fixed else k.shape[1]
    q, block_indices = (F.pad(t, (0, 0, 0, 0, 0, length - t.shape[1])) for t in (q, block_indices))
    grouped = q.float().unflatten(2, (k.shape[2], -1)) * q.shape[-1] ** -0.5
    position = torch.arange(k.shape[1] - length, k.shape[1])[:, None, None, None]
    top = torch.full((*grouped.shape[:-1], 1), torch.finfo(torch.float32).min)
    total, out = torch.zeros_like(top), torch.zeros(*grouped.shape[:-1], v.shape[-1])
    for block, (keys, values) in enumerate(zip(k.float().split(block_size, 1), v.float().split(block_size, 1))):
        causal = block * block_size + torch.arange(keys.shape[1]) <= position
        visible = (block_indices == block).any(-1)[..., None, None] & causal
        scores = torch.einsum("bthgd,bshd->bthgs", grouped, keys).masked_fill(~visible, -torch.inf)
        previous, top = top, torch.maximum(top, scores.amax(-1, keepdim=True))
        weights, rescale = (scores - top).exp(), (previous - top).exp()
        total = total * rescale + weights.sum(-1, keepdim=True)
        out = out * rescale + torch.einsum("bthgs,bshd->bthgd", weights, values)
    return (out / total.masked_fill(total == 0, 1)).flatten(2, 3).to(q.dtype)


def bad(q, k, v, block_indices, block_size=16):
    return _kernel(q, k, v, block_indices, block_size, False)


def ok(q, k, v, block_indices, block_size=16):
    return _kernel(q, k, v, block_indices, block_size, True)


def example():
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, 64, heads, 32).half() for heads in (16, 1, 1))
    future = torch.arange(4) * 16 > torch.arange(64)[:, None, None]
    return q, k, v, torch.rand(2, 64, 1, 4).masked_fill(future, -1).topk(2).indices.sort(-1).values


def trigger():
    assert relative_error(ok(*example()), reference(*example())) < 2e-3
    q, k, v, block_indices = example()
    args = q[:, -1:].contiguous(), k, v, block_indices[:, -1:].contiguous()
    assert relative_error(ok(*args), reference(*args)) < 2e-3
    assert bad(*args).shape != reference(*args).shape
