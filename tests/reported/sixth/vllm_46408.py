"""vllm-project/vllm#46408: under expert parallelism, -1 in topk_ids marks a slot whose expert is on another rank.
The matmul leaves that slot unwritten, and the final reduction sums it with the others.

Chosen: only the reduction, not the PR's change to the id remapping; the example is a single rank, where every
expert is local; blocks of 1024 columns.
"""

import torch

BLOCK = 1024


def reference(slots, topk_ids):
    return torch.where(topk_ids[..., None] >= 0, slots, 0).sum(1)


def _kernel(slots, topk_ids, fixed):
    tokens, topk, hidden = slots.shape
    assert topk_ids.shape == (tokens, topk) and (topk_ids >= -1).all()
    out = slots.new_empty(tokens, hidden)
    for start in range(0, hidden, BLOCK):
        tile = slots[..., start : start + BLOCK].to(torch.promote_types(slots.dtype, torch.float32))
        total = tile.new_zeros(tokens, tile.shape[2])
        for slot in range(topk):
            total += torch.where(topk_ids[:, slot, None] >= 0, tile[:, slot], 0) if fixed else tile[:, slot]
        out[:, start : start + BLOCK] = total
    return out


def bad(slots, topk_ids):
    return _kernel(slots, topk_ids, False)


def ok(slots, topk_ids):
    return _kernel(slots, topk_ids, True)


def example():
    return torch.randn(16, 4, 512, dtype=torch.bfloat16), torch.randn(16, 32).topk(4).indices


def _matches(fn, slots, topk_ids):
    return torch.allclose(fn(slots, topk_ids).double(), reference(slots.double(), topk_ids), atol=1e-5, rtol=1e-2)


def trigger():
    torch.manual_seed(0)
    slots, topk_ids = example()
    assert _matches(ok, slots, topk_ids)
    local = torch.where(topk_ids < 16, topk_ids, -1)
    assert _matches(ok, slots, local) and not _matches(bad, slots, local)
