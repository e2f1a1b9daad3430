"""vllm-project/vllm#44563: the int4 MoE GEMM exists only for K blocks of 1, 2, 4 or 8 quantisation groups, but the
heuristic that picks the block can return other counts (16 for K = 2048, 3 for K = 1344, with groups of 32), and the
launch raises.

Chosen: one GEMM with symmetric weights, two to a byte, no routing weights, and the K blocks added up in fp32.
"""

import torch

from tests.reported.comparing import outputs_agree


def _weights(packed, scales, dtype):
    codes = torch.stack([packed & 15, packed >> 4], -1).flatten(-2).to(dtype) - 8
    return codes * scales.to(dtype).repeat_interleave(codes.shape[-1] // scales.shape[-1], -1)


def reference(x, packed, scales, ids):
    wide = torch.promote_types(x.dtype, torch.float32)
    every = torch.einsum("mk,enk->men", x.to(wide), _weights(packed, scales, wide))
    return every[torch.arange(len(x))[:, None], ids.long()].to(x.dtype)


def _block_k(tokens, top_k, experts, n, k, group, fixed):
    block, routed, block_m = max(128, group), tokens * top_k, min(16, tokens)
    row_blocks = (routed + block_m - 1) / block_m + experts
    if tokens <= block_m:
        row_blocks = min(row_blocks, routed)
    programs = row_blocks * (k // block) * (n // block)
    if k % 256 == 0 and programs >= 256:
        block = max(block, 256)
    if row_blocks <= 16 and programs >= 512 and block <= 512 and k % (2 * block) == 0:
        block *= 2
    counts = (8, 4, 2, 1) if fixed else range(block // group, 0, -1)
    return next(c * group for c in counts if c * group <= block and k % (c * group) == 0)


def _kernel(x, packed, scales, ids, fixed):
    assert x.ndim == ids.ndim == 2 and packed.ndim == scales.ndim == 3 and min(x.numel(), scales.numel()) > 0
    assert x.dtype == scales.dtype and x.dtype in (torch.float16, torch.bfloat16) and packed.dtype == torch.uint8
    (tokens, k), (experts, n, _) = x.shape, packed.shape
    assert packed.shape[2] * 2 == k and scales.shape[:2] == (experts, n) and k % scales.shape[2] == 0
    assert len(ids) == tokens and ids.min() >= 0 and ids.max() < experts
    group = k // scales.shape[2]
    assert group in (32, 64, 128)
    block = _block_k(tokens, ids.shape[1], experts, n, k, group, fixed)
    if block // group not in (1, 2, 4, 8):
        raise RuntimeError(f"no kernel for {block // group} groups to a K block")
    out = torch.zeros(*ids.shape, n)
    for expert in ids.unique().tolist():
        rows, slots = (ids == expert).nonzero(as_tuple=True)
        w = _weights(packed[expert], scales[expert], torch.float32)
        parts = zip(x[rows].float().split(block, 1), w.split(block, 1), strict=True)
        out[rows, slots] = sum(a @ b.T for a, b in parts)
    return out.to(x.dtype)


def bad(x, packed, scales, ids):
    return _kernel(x, packed, scales, ids, fixed=False)


def ok(x, packed, scales, ids):
    return _kernel(x, packed, scales, ids, fixed=True)


def _inputs(tokens, n, k, group):
    packed, scales = torch.randint(256, (8, n, k // 2), dtype=torch.uint8), torch.rand(8, n, k // group) / 20
    ids = torch.randn(tokens, 8).topk(2).indices.int()
    return (torch.randn(tokens, k) / 10).half(), packed, scales.half(), ids


def example():
    torch.manual_seed(0)
    return _inputs(4, 128, 128, 64)


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-2, atol=2e-3)


def trigger():
    assert _right(ok, example())
    args = _inputs(1, 128, 1344, 32)
    assert _right(ok, args)
    try:
        bad(*args)
    except RuntimeError:
        return
    raise AssertionError("bad did not raise")
