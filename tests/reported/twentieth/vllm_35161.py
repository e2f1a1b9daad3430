"""vllm-project/vllm#35161: moe_align_block_size filled the unused tail of expert_ids with 0. The kernel that reads it
expects -1 for a block without an expert, so those blocks looked like work for expert 0.

Chosen: the three results are returned; tokens keep their order within an expert; no expert map. Rests on the report's
text alone.
"""

import torch


def reference(topk_ids, num_experts, block_size):
    flat = topk_ids.flatten()
    capacity = len(flat) + num_experts * (block_size - 1)
    sorted_ids = torch.full((capacity,), len(flat), dtype=torch.int32)
    expert_ids = torch.full((-(-capacity // block_size),), -1, dtype=torch.int32)
    used = 0
    for expert in range(num_experts):
        tokens = (flat == expert).nonzero().flatten()
        blocks = -(-len(tokens) // block_size)
        sorted_ids[used * block_size : used * block_size + len(tokens)] = tokens
        expert_ids[used : used + blocks] = expert
        used += blocks
    return sorted_ids, expert_ids, torch.tensor([used * block_size], dtype=torch.int32)


def _kernel(topk_ids, num_experts, block_size, fixed):
    assert num_experts > 0 and block_size > 0
    flat = topk_ids.flatten().long()
    capacity = len(flat) + num_experts * (block_size - 1)
    tokens = ((flat >= 0) & (flat < num_experts)).nonzero().flatten()
    experts, order = flat[tokens].sort(stable=True)
    counts = torch.bincount(experts, minlength=num_experts)
    padded = (counts + block_size - 1) // block_size * block_size
    ends = padded.cumsum(0)
    shift = (ends - padded) - (counts.cumsum(0) - counts)
    sorted_ids = torch.full((capacity,), len(flat), dtype=torch.int32)
    sorted_ids[torch.arange(len(tokens)) + shift[experts]] = tokens[order].int()
    owner = torch.searchsorted(ends, torch.arange(0, capacity, block_size), right=True)
    return sorted_ids, torch.where(owner < num_experts, owner, -1 if fixed else 0).int(), ends[-1:].int()


def bad(topk_ids, num_experts, block_size):
    return _kernel(topk_ids, num_experts, block_size, False)


def ok(topk_ids, num_experts, block_size):
    return _kernel(topk_ids, num_experts, block_size, True)


def example():
    torch.manual_seed(0)
    return torch.rand(32, 8).topk(2).indices.int(), 8, 16


def trigger():
    args = example()
    assert all(map(torch.equal, ok(*args), reference(*args)))
    assert not torch.equal(bad(*args)[1], reference(*args)[1])
