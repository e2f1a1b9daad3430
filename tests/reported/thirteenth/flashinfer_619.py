"""flashinfer-ai/flashinfer#619: RoPE by position ids was changed to give each row of threads one head of one token, but
its grid was still sized for one row a token. Only the first few pairs of token and head are rotated.

Chosen: the form that returns new tensors, rotating the two halves of the whole head; outputs that are not written are
zero; angles are fp32 in the reference too.
"""

import torch

from tests.reported.comparing import outputs_agree


def _angles(pos_ids, dim, theta):
    return pos_ids.float()[:, None] * theta ** (-torch.arange(0, dim, 2).float() / dim)


def _rotate(x, angles):
    a, b = x.to(torch.promote_types(x.dtype, torch.float32)).chunk(2, -1)
    return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1).to(x.dtype)


def reference(q, k, pos_ids, theta=1e4):
    angles = _angles(pos_ids, q.shape[-1], theta)[:, None]
    return _rotate(q, angles), _rotate(k, angles)


def _kernel(q, k, pos_ids, theta, fixed):
    assert q.ndim == k.ndim == 3 and q.shape[2] == k.shape[2] and q.shape[2] in (64, 128, 256)
    assert q.dtype == k.dtype and q.dtype in (torch.float16, torch.bfloat16)
    assert pos_ids.shape == (len(q),) == (len(k),) and theta > 0
    both = torch.cat([q, k], 1)
    tokens, heads, dim = both.shape
    rows_per_block = 128 // (dim // 8)
    blocks = -(-(tokens * heads if fixed else tokens) // rows_per_block)
    index = torch.arange(min(blocks * rows_per_block, tokens * heads))
    token, head = index // heads, index % heads
    out = torch.zeros_like(both)
    out[token, head] = _rotate(both[token, head], _angles(pos_ids[token], dim, theta))
    return out[:, : q.shape[1]].contiguous(), out[:, q.shape[1] :].contiguous()


def bad(q, k, pos_ids, theta=1e4):
    return _kernel(q, k, pos_ids, theta, fixed=False)


def ok(q, k, pos_ids, theta=1e4):
    return _kernel(q, k, pos_ids, theta, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.randn(19, 8, 128).half(), torch.randn(19, 2, 128).half(), torch.arange(19, dtype=torch.int32)


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 2e-3)


def trigger():
    assert _right(ok, example())
    assert not _right(bad, example())
