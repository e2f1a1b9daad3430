"""vllm-project/vllm#49087: the grid of the identity-expert kernel is sized by floor division, so no program covers
the columns after the last full block of 256, and they stay zero.

Chosen: the wrapper's rewriting of the routing tensors is left out.
"""

import torch

from tests.reported.comparing import outputs_agree

BLOCK = 256


def reference(expert_indices, expert_scales, num_experts, hidden_states):
    weight = torch.where(expert_indices >= num_experts, expert_scales, 0.0).sum(-1, keepdim=True)
    return (hidden_states * weight).to(hidden_states.dtype)


def _kernel(expert_indices, expert_scales, num_experts, hidden_states, fixed):
    tokens, hidden = hidden_states.shape
    scales = torch.where(expert_indices >= num_experts, expert_scales.float(), 0.0)
    out = torch.zeros(tokens, hidden, dtype=hidden_states.dtype)
    for block in range(-(-hidden // BLOCK) if fixed else hidden // BLOCK):
        cols = slice(block * BLOCK, (block + 1) * BLOCK)
        h = hidden_states[:, cols].float()
        acc = torch.zeros_like(h)
        for slot in range(scales.shape[1]):
            acc += h * scales[:, slot, None]
        out[:, cols] = acc
    return out


def bad(expert_indices, expert_scales, num_experts, hidden_states):
    return _kernel(expert_indices, expert_scales, num_experts, hidden_states, fixed=False)


def ok(expert_indices, expert_scales, num_experts, hidden_states):
    return _kernel(expert_indices, expert_scales, num_experts, hidden_states, fixed=True)


def example():
    torch.manual_seed(0)
    scales, indices = torch.randn(16, 12).softmax(-1).topk(4)
    return indices.int(), scales, 8, torch.randn(16, 512, dtype=torch.bfloat16)


def trigger():
    assert outputs_agree(reference, ok, example(), 1e-2)
    for hidden in (128, 384):
        args = (*example()[:3], torch.randn(16, hidden, dtype=torch.bfloat16))
        assert not outputs_agree(reference, bad, args, 1e-2)
        assert outputs_agree(reference, ok, args, 1e-2)
