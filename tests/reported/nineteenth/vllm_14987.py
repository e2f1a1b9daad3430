"""vllm-project/vllm#14987: with block-quantised FP8, the fused MoE kernel reads one pair of scales for each tile along
K. A tuned tile wider than the quantisation group therefore applied the first group's scales to the later ones. The
fix caps the tile at the group size.

Chosen: one expert GEMM; the tile width, which the real launcher takes from a configuration, is an argument; the form
of the cap. The kernel's loop was seen in a public copy, the fix was not.
"""

import torch

from tests.reported.comparing import relative_error

GROUP = 128


def reference(a, b, a_scale, b_scale, topk_ids, block_size_k=128):
    n, k = b.shape[1:]
    x = a.float() * a_scale.repeat_interleave(GROUP, 1)[:, :k]
    w = b.float() * b_scale.repeat_interleave(GROUP, 1).repeat_interleave(GROUP, 2)[:, :n, :k]
    return torch.einsum("mk,mtnk->mtn", x, w[topk_ids.long()]).bfloat16()


def _kernel(a, b, a_scale, b_scale, topk_ids, block_size_k, fixed):
    n, k = b.shape[1:]
    assert a.shape[1] == k and a_scale.shape[1] == -(-k // GROUP)
    assert b_scale.shape[1:] == (-(-n // GROUP), -(-k // GROUP))
    assert block_size_k >= 16 and block_size_k & (block_size_k - 1) == 0  # Triton's rule for a tile of tl.dot
    tile = min(block_size_k, GROUP) if fixed else block_size_k
    ids = topk_ids.long()
    column_scale = b_scale[:, torch.arange(n) // GROUP][ids]
    acc = torch.zeros(*ids.shape, n)
    for start in range(0, k, tile):
        left, right = a[:, start : start + tile].float(), b[..., start : start + tile].float()
        part = torch.einsum("mk,mtnk->mtn", left, right[ids])
        acc = acc + part * a_scale[:, start // GROUP, None, None] * column_scale[..., start // GROUP]
    return acc.bfloat16()


def bad(a, b, a_scale, b_scale, topk_ids, block_size_k=128):
    return _kernel(a, b, a_scale, b_scale, topk_ids, block_size_k, False)


def ok(a, b, a_scale, b_scale, topk_ids, block_size_k=128):
    return _kernel(a, b, a_scale, b_scale, topk_ids, block_size_k, True)


def example():
    torch.manual_seed(0)
    a, b = ((torch.randn(shape) * 50).to(torch.float8_e4m3fn) for shape in ((7, 512), (4, 128, 512)))
    ids = torch.randn(7, 4).topk(2).indices.int()
    return a, b, torch.rand(7, 4) * 1e-2, torch.rand(4, 1, 4) * 1e-2, ids


kwargs = {"block_size_k": 128}


def trigger():
    args = example()
    assert relative_error(ok(*args), reference(*args)) < 1e-2
    assert relative_error(ok(*args, 256), reference(*args, 256)) < 1e-2
    assert relative_error(bad(*args, 256), reference(*args, 256)) > 0.2
