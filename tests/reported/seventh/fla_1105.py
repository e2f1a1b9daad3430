"""fla-org/flash-linear-attention#1105: the DeltaFormer forward applies the causal mask only to key tiles that begin
inside the current chunk. A tile that straddles the start of the chunk goes unmasked, so future keys enter the
softmax.

Chosen: only the stage that computes u, heads first; key tiles of 64; rows of u that are not yet written read as zero;
masked scores are -inf; autograd supplies the backward.
"""

import torch

from tests.reported.comparing import outputs_agree

TILE = 64


def reference(q, k, v, beta, chunk=64):
    rows = [v[:, :, :1]]
    for t in range(1, q.shape[2]):
        p = (q[:, :, t : t + 1] @ k[:, :, :t].mT * q.shape[-1] ** -0.5).softmax(-1)
        rows.append(v[:, :, t : t + 1] - beta[:, :, t, None, None] * (p @ torch.cat(rows, 2)))
    return torch.cat(rows, 2)


def _kernel(q, k, v, beta, chunk, fixed):
    assert q.shape == k.shape == v.shape and beta.shape == q.shape[:3] and chunk > 0
    length, u = q.shape[2], v[:, :, :0].float()
    for start in range(0, length, chunk):
        end = min(start + chunk, length)
        row, col = torch.arange(start, end)[:, None], torch.arange(end)
        scores = q[:, :, start:end].float() @ k[:, :, :end].float().mT * q.shape[-1] ** -0.5
        tile_start = col // TILE * TILE
        masked_tile = tile_start + TILE > start if fixed else tile_start >= start
        first = (row == 0) & (col == 0)  # the first token sees nothing: keep its softmax finite
        seen = scores.masked_fill(masked_tile & (col >= row) & ~first, -torch.inf)
        p = seen.softmax(-1).masked_fill(col >= row, 0) * beta[:, :, start:end, None].float()
        rhs = v[:, :, start:end].float() - p[..., :start] @ u
        solved = torch.linalg.solve_triangular(p[..., start:], rhs, upper=False, unitriangular=True)
        u = torch.cat([u, solved], 2)
    return u.to(v.dtype)


def bad(q, k, v, beta, chunk=64):
    return _kernel(q, k, v, beta, chunk, fixed=False)


def ok(q, k, v, beta, chunk=64):
    return _kernel(q, k, v, beta, chunk, fixed=True)


def example():
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, 2, 128, 64, dtype=torch.float16, requires_grad=True) for _ in range(3))
    return q, k, v, torch.randn(2, 2, 128).sigmoid().half().requires_grad_()


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 4e-3)


def trigger():
    assert _right(ok, example())
    args = (*(torch.randn(1, 2, 192, 64).half() for _ in range(3)), torch.rand(1, 2, 192).half(), 48)
    assert _right(ok, args)
    assert not _right(bad, args)
