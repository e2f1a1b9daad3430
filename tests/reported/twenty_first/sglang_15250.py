"""sgl-project/sglang#15250: to make room for the id -1 of an expert held elsewhere, the MoE align kernel added one to
every id. Its counters still numbered `num_experts`, so the last expert was left out of the counts and the positions.
The proposed fix (closed unmerged) keeps the ids as they are and skips those out of range.

Chosen: the caller passes the true number of experts; the tokens of an expert keep their order; the write past the
counters is dropped; unused slots hold the number of ids and unused blocks -1. Rests on the report's text alone.
"""

import torch


def _outputs(count, num_experts, block_size):
    slots = count + num_experts * (block_size - 1)
    return torch.full((slots,), count, dtype=torch.int32), torch.full((-(-slots // block_size),), -1, dtype=torch.int32)


def reference(topk_ids, num_experts, block_size):
    flat, at = topk_ids.flatten(), 0
    sorted_ids, expert_ids = _outputs(len(flat), num_experts, block_size)
    for expert in range(num_experts):
        mine = (flat == expert).nonzero()[:, 0]
        blocks = -(-len(mine) // block_size)
        sorted_ids[at : at + len(mine)] = mine
        expert_ids[at // block_size : at // block_size + blocks] = expert
        at += blocks * block_size
    return sorted_ids, expert_ids, torch.tensor([at], dtype=torch.int32)


def _kernel(topk_ids, num_experts, block_size, fixed):
    flat, shift = topk_ids.flatten().long(), 0 if fixed else 1
    assert num_experts > 0 and block_size > 0 and ((flat >= -1) & (flat < num_experts)).all()
    sorted_ids, expert_ids = _outputs(len(flat), num_experts, block_size)
    token = ((flat >= 0) & (flat + shift < num_experts)).nonzero()[:, 0]
    bucket, order = (flat[token] + shift).sort(stable=True)
    counts = torch.bincount(bucket, minlength=num_experts)
    padded = (counts + block_size - 1) // block_size * block_size
    ends = padded.cumsum(0)
    rank = torch.arange(len(token)) - (counts.cumsum(0) - counts)[bucket]
    sorted_ids[(ends - padded)[bucket] + rank] = token[order].int()
    starts = torch.arange(int(ends[-1]) // block_size) * block_size
    expert_ids[: len(starts)] = torch.searchsorted(ends, starts, right=True) - shift
    return sorted_ids, expert_ids, ends[-1:].int()


def bad(topk_ids, num_experts, block_size):
    return _kernel(topk_ids, num_experts, block_size, False)


def ok(topk_ids, num_experts, block_size):
    return _kernel(topk_ids, num_experts, block_size, True)


def example():
    torch.manual_seed(0)
    return torch.rand(32, 8).topk(2).indices.int(), 8, 16


def trigger():
    remote = (torch.tensor([[0, -1], [3, 1], [-1, 3]], dtype=torch.int32), 4, 4)
    for args in (example(), remote):
        assert all(map(torch.equal, ok(*args), reference(*args)))
    assert not all(map(torch.equal, bad(*remote), reference(*remote)))
