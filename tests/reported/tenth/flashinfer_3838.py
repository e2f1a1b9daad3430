"""flashinfer-ai/flashinfer#3838: the SM120 NVFP4 attention takes each block's mean off the queries and adds its scores
back as a correction. The kernel addresses that as one row for each block, but is handed one row for each token, so
blocks, heads and batch entries get the correction of an earlier block.

Chosen: only the first of the report's three faults; the 4-bit quantization is left out; no causal mask; bf16.
"""

import torch

from tests.reported.comparing import outputs_agree

BLOCK = 128


def reference(q, k, v):
    return (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v


def _kernel(q, k, v, fixed):
    assert q.ndim == 4 and q.shape == k.shape == v.shape and q.dtype in (torch.float16, torch.bfloat16)
    batch, heads, length, size = q.shape
    assert q.numel() and length % BLOCK == 0 and size in (64, 128)
    blocks = q.float().unflatten(2, (-1, BLOCK))
    mean, keys = blocks.mean(3, keepdim=True), k.float().mT[:, :, None]
    handed = mean @ keys
    if not fixed:
        handed = handed.repeat_interleave(BLOCK, 3)
    correction = handed.reshape(-1, length)[: batch * heads * length // BLOCK].view(batch, heads, -1, 1, length)
    scores = ((blocks - mean) @ keys + correction).flatten(2, 3) * size**-0.5
    return (scores.softmax(-1) @ v.float()).to(q.dtype)


def bad(q, k, v):
    return _kernel(q, k, v, fixed=False)


def ok(q, k, v):
    return _kernel(q, k, v, fixed=True)


def example():
    torch.manual_seed(0)
    return tuple(torch.randn(1, 2, 256, 64).bfloat16() for _ in range(3))


def trigger():
    q, k, v = example()
    assert outputs_agree(reference, ok, (q, k, v), 1e-2)
    args = q + torch.randn(1, 2, 2, 64).repeat_interleave(BLOCK, 2).bfloat16(), k, v
    assert outputs_agree(reference, ok, args, 1e-2)
    assert not outputs_agree(reference, bad, args, 1e-2)
