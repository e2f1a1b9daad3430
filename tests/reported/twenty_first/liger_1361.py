"""linkedin/Liger-Kernel#1361: the combine step of the fused MoE counted its tiles of 32 tokens by rounding down. The
last 1 to 31 rows of the output were never written.

Chosen: the combine step alone, on one device, with the experts' outputs already gathered; the output starts
uninitialised; any floating type. I saw the kernel's arguments and tile sizes, not its loop.
Rests on the report's text alone.
"""

import torch

from tests.reported.comparing import relative_error

TILE = 32


def reference(expert_out, weights, slots):
    return (expert_out[slots].float() * weights.float()[..., None]).sum(1).to(expert_out.dtype)


def _kernel(expert_out, weights, slots, fixed):
    (tokens, topk), hidden = slots.shape, expert_out.shape[1]
    assert weights.shape == slots.shape and topk <= 16 and hidden % 8 == 0
    assert ((slots >= 0) & (slots < len(expert_out))).all()
    out = expert_out.new_empty(tokens, hidden)
    tiles = (tokens + TILE - 1) // TILE if fixed else tokens // TILE
    row = torch.arange(tiles * TILE)
    live = row < tokens
    source, acc = row.where(live, 0), torch.zeros(len(row), hidden)
    for k in range(topk):
        acc += expert_out[slots[source, k]].float() * weights[source, k, None].float()
    out[row[live]] = acc[live].to(out.dtype)
    return out


def bad(expert_out, weights, slots):
    return _kernel(expert_out, weights, slots, False)


def ok(expert_out, weights, slots):
    return _kernel(expert_out, weights, slots, True)


def _inputs(tokens):
    slots = torch.randperm(2 * tokens).view(tokens, 2).int()
    return torch.randn(2 * tokens, 256).bfloat16(), torch.randn(tokens, 2).softmax(-1).bfloat16(), slots


def example():
    torch.manual_seed(0)
    return _inputs(64)


def trigger():
    assert relative_error(ok(*example()), reference(*example())) < 1e-2
    ragged = _inputs(45)
    got = bad(*ragged)  # First, so that its memory cannot hold a right answer left by another call.
    assert relative_error(ok(*ragged), reference(*ragged)) < 1e-2
    assert relative_error(got, reference(*ragged)) > 0.1
