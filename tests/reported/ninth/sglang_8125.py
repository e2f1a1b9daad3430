"""sgl-project/sglang#8125: with a fused shared expert, routing picks one expert too many and puts the shared one in the
last place. The top-k is not sorted, so the expert that gives way need not be the one with the lowest score.

Chosen: softmax scores and no groups; the unsorted top-k lists experts by index; routed experts are returned by index
and renormalised in fp32; the shared expert has the next free index and weight one; ties go to the lower index.
"""

import torch
from torch.nn.functional import pad

from tests.reported.comparing import outputs_agree


def reference(logits, topk, shared=0):
    ids = logits.argsort(dim=1, descending=True, stable=True)[:, : topk - shared].sort(1).values
    weights = logits.gather(1, ids).softmax(1)
    return pad(weights, (0, shared), value=1.0), pad(ids, (0, shared), value=logits.shape[1]).int()


def _kernel(logits, topk, shared, fixed):
    assert logits.ndim == 2 and shared in (0, 1) and shared < topk <= logits.shape[1]
    logits = logits.float()
    ids = logits.argsort(dim=1, descending=True, stable=True)[:, :topk]
    if not (fixed and shared):
        ids = ids.sort(1).values
    routed = ids[:, : topk - shared].sort(1).values
    weights, ids = torch.ones(ids.shape), torch.full(ids.shape, logits.shape[1], dtype=torch.int32)
    weights[:, : topk - shared] = logits.gather(1, routed).softmax(1)
    ids[:, : topk - shared] = routed
    return weights, ids


def bad(logits, topk, shared=0):
    return _kernel(logits, topk, shared, fixed=False)


def ok(logits, topk, shared=0):
    return _kernel(logits, topk, shared, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.randn(16, 64), 6


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-5)


def trigger():
    assert _right(ok, example())
    args = torch.randn(16, 256), 9, 1
    assert _right(ok, args)
    assert not _right(bad, args)
