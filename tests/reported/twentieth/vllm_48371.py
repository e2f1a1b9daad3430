"""vllm-project/vllm#48371: moe_fused_mul_sum looked up every id in expert_map, including the -1 that marks a slot
routed to another rank. It read the word before the map and summed the slot whenever that word was not negative.

Chosen: the word before the map is the storage's own when the map is a view, and 0 otherwise; the sum is returned; the
example has an expert map and no -1 among its ids.
"""

import torch

from tests.reported.comparing import relative_error


def reference(inputs, topk_weights, topk_ids, expert_map):
    local = (topk_ids >= 0) & (expert_map[topk_ids.long().clamp(min=0)] >= 0)
    terms = torch.where(local[..., None], inputs.float(), 0) * topk_weights.float()[..., None]
    return terms.sum(1).to(inputs.dtype)


def _kernel(inputs, topk_weights, topk_ids, expert_map, fixed):
    assert inputs.dim() == 3 and inputs.shape[:2] == topk_weights.shape == topk_ids.shape
    assert inputs.is_contiguous() and topk_weights.is_contiguous()
    offset = expert_map.storage_offset()
    before = expert_map.as_strided((1,), (1,), offset - 1) if offset else expert_map.new_zeros(1)
    local = torch.cat([before, expert_map])[topk_ids.long() + 1] >= 0
    if fixed:
        local = local & (topk_ids >= 0)
    total = torch.zeros(inputs.shape[0], inputs.shape[2])
    for slot in range(inputs.shape[1]):
        loaded = torch.where(local[:, slot, None], inputs[:, slot].float(), 0)
        total = total + loaded * topk_weights[:, slot, None].float()
    return total.to(inputs.dtype)


def bad(inputs, topk_weights, topk_ids, expert_map):
    return _kernel(inputs, topk_weights, topk_ids, expert_map, False)


def ok(inputs, topk_weights, topk_ids, expert_map):
    return _kernel(inputs, topk_weights, topk_ids, expert_map, True)


def example():
    torch.manual_seed(0)
    weights, ids = torch.randn(16, 8).softmax(-1).topk(2)
    expert_map = torch.tensor([0, 1, 2, 3, -1, -1, -1, -1], dtype=torch.int32)
    return torch.randn(16, 2, 128).bfloat16(), weights, ids.int(), expert_map


def trigger():
    args = example()
    assert relative_error(ok(*args), reference(*args)) < 1e-2
    args[2][args[2] >= 4] = -1
    assert relative_error(ok(*args), reference(*args)) < 1e-2
    assert relative_error(bad(*args), reference(*args)) > 0.1
