"""ROCm/aiter#5286: the block-scaled FP8 GEMM splits K eight ways for at most 8 rows, without rounding a share up to
whole tiles of 128. Each share then runs into the next, takes the wrong scales, and the last one reads past K.

Chosen: the issue is open, so `ok` rounds the share up; memory after the end of a tensor reads as NaN; no split for
more than 8 rows; an fp32 result.
"""

import torch
import torch.nn.functional as F

from tests.reported.comparing import outputs_agree

TILE = 128


def reference(x, w, x_scale, w_scale):
    n, k = w.shape
    xs = x_scale.repeat_interleave(TILE, 1)[:, :k]
    ws = w_scale.repeat_interleave(TILE, 0).repeat_interleave(TILE, 1)[:n, :k]
    return (x.to(xs.dtype) * xs) @ (w.to(ws.dtype) * ws).T


def _memory(t):
    """The rows of t, each running on into what follows it in memory."""
    flat = F.pad(t.float().flatten(), (0, 2 * TILE), value=torch.nan)
    return flat.as_strided((len(t), t.shape[1] + 2 * TILE), (t.shape[1], 1))


def _kernel(x, w, x_scale, w_scale, fixed):
    (m, k), n = x.shape, len(w)
    tiles = -(-k // TILE)
    assert w.shape[1] == k and x_scale.shape == (m, tiles) and w_scale.shape == (-(-n // TILE), tiles)
    share = -(-k // (8 if m <= 8 else 1))
    if fixed:
        share = -(-share // TILE) * TILE
    a, b, a_scale, b_scale = map(_memory, (x, w, x_scale, w_scale))
    out, band = torch.zeros(m, n), torch.arange(n) // TILE
    for first in range(0, k, share):
        acc = torch.zeros(m, n)
        for start in range(first, min(first + share, k), TILE):
            stop = min(start + TILE, k) if k % TILE else start + TILE  # an even K is loaded unmasked
            group = start // TILE
            acc += a[:, start:stop] @ b[:, start:stop].T * a_scale[:, group, None] * b_scale[band, group]
        out += acc
    return out


def _inputs(m, n, k):
    x, w = ((torch.randn(rows, k) / 10).to(torch.float8_e4m3fn) for rows in (m, n))
    return x, w, torch.rand(m, k // TILE), torch.rand(n // TILE, k // TILE)


def bad(x, w, x_scale, w_scale):
    return _kernel(x, w, x_scale, w_scale, fixed=False)


def ok(x, w, x_scale, w_scale):
    return _kernel(x, w, x_scale, w_scale, fixed=True)


def example():
    torch.manual_seed(0)
    return _inputs(32, 256, 1024)


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-4, atol=1e-5)


def trigger():
    assert _right(ok, example())
    assert _right(bad, _inputs(4, 128, 5120))
    args = _inputs(4, 128, 12800)
    assert _right(ok, args)
    assert not _right(bad, args)
