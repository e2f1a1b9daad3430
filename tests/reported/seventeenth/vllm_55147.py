"""vllm-project/vllm#55147: fused_topk allocates the expert ids in the dtype that its caller asks for, but the AITER
routing kernel always stores 32-bit ids. With int64 ids, each slot of the buffer's first half holds two ids glued
together, and the second half is never written.

Chosen: rests on the report's text alone. Softmax scoring only, with ties going to the lower expert. A fixed negative
number stands for uninitialised memory. The twin gives the kernel an int32 buffer and widens it afterwards.
"""

import torch

from tests.reported.comparing import is_near


def reference(gating, topk, renormalize=True, indices_type=torch.int32):
    probs, ids = gating.float().softmax(-1).sort(dim=-1, descending=True, stable=True)
    weights = probs[:, :topk]
    if renormalize:
        weights = weights / weights.sum(-1, keepdim=True)
    return weights, ids[:, :topk].to(indices_type)


def _kernel(weights, ids, gating, renormalize):
    probs, order = gating.float().softmax(-1).sort(dim=-1, descending=True, stable=True)
    tokens, topk = weights.shape
    words = ids.view(-1).view(torch.int32)
    for rank in range(topk):
        weights[:, rank] = probs[:, rank]
        words[torch.arange(tokens) * topk + rank] = order[:, rank].int()
    if renormalize:
        weights /= weights.sum(-1, keepdim=True)


def _route(gating, topk, renormalize, indices_type, buffer_type):
    assert gating.dim() == 2 and gating.shape[0] > 0 and 0 < topk <= gating.shape[1]
    assert indices_type in (torch.int32, torch.int64)
    weights = torch.empty(gating.shape[0], topk, dtype=torch.float32)
    ids = torch.full((gating.shape[0], topk), -123456789, dtype=buffer_type)
    _kernel(weights, ids, gating, renormalize)
    return weights, ids.to(indices_type)


def bad(gating, topk, renormalize=True, indices_type=torch.int32):
    return _route(gating, topk, renormalize, indices_type, indices_type)


def ok(gating, topk, renormalize=True, indices_type=torch.int32):
    return _route(gating, topk, renormalize, indices_type, torch.int32)


def example():
    torch.manual_seed(0)
    return torch.randn(16, 8, dtype=torch.bfloat16), 2


def trigger():
    args = example()
    wide = (torch.randn(256, 64), 6, True, torch.int64)
    for case in (args, wide):
        (weights, ids), want = ok(*case), reference(*case)
        assert is_near(weights, want[0], 1e-6) and torch.equal(ids, want[1])
    assert not torch.equal(bad(*wide)[1], reference(*wide)[1])
