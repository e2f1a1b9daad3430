"""ggml-org/llama.cpp#19098: in the CUDA flash attention kernels a query whose keys are all masked ends with a softmax
sum of zero. The last step divided by it and gave NaN. The fix writes zeros for such rows.

Chosen: of the report's two faults, this one and not the overflow of fp16 accumulators; fp16 inputs, an additive mask
shared by the heads, tiles of 64 keys and a finite starting maximum. Rests on the report's text alone.
"""

import torch

from tests.reported.comparing import relative_error

TILE = 64


def reference(q, k, v, mask):
    scores = q.float() @ k.float().mT * q.shape[-1] ** -0.5 + mask.float()
    p = scores.softmax(-1).masked_fill(mask.isneginf().all(-1, keepdim=True), 0)
    return (p @ v.float()).to(q.dtype)


def _kernel(q, k, v, mask, fixed):
    heads, queries, dim = q.shape
    keys = k.shape[1]
    assert k.shape == v.shape == (heads, keys, dim) and mask.shape == (queries, keys) and keys > 0
    top = torch.full((heads, queries, 1), torch.finfo(torch.float32).min)
    total, acc = torch.zeros(heads, queries, 1), torch.zeros(heads, queries, dim)
    for lo in range(0, keys, TILE):
        tile = slice(lo, lo + TILE)
        scores = q.float() @ k[:, tile].float().mT * dim**-0.5 + mask[:, tile].float()
        new_top = torch.maximum(top, scores.amax(-1, keepdim=True))
        p, rescale = (scores - new_top).exp(), (top - new_top).exp()
        total = total * rescale + p.sum(-1, keepdim=True)
        acc, top = acc * rescale + p @ v[:, tile].float(), new_top
    if fixed:
        total = total.masked_fill(total == 0, 1)
    return (acc / total).to(q.dtype)


def bad(q, k, v, mask):
    return _kernel(q, k, v, mask, False)


def ok(q, k, v, mask):
    return _kernel(q, k, v, mask, True)


def example():
    torch.manual_seed(0)
    q, k, v = (torch.randn(4, n, 64).half() for n in (32, 128, 128))
    return q, k, v, torch.full((32, 128), -torch.inf).triu(97).half()


def trigger():
    blind = example()
    blind[3][3] = -torch.inf
    for args in (example(), blind):
        assert relative_error(ok(*args), reference(*args)) < 2e-3
    assert bad(*blind)[:, 3].isnan().all()
