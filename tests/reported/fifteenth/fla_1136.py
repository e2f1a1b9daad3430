"""fla-org/flash-linear-attention#1136: in the head-first layout the cumsum kernels start a head at bos * H + head * T.
For packed sequences T is by then the length of one segment, so with several heads and several segments they sum the
wrong stretches of memory.

Chosen: the chunk-local forward sum of scalar gates. The example is packed and token-first, as the library's own callers
are. Both versions ask that the segments cover the sequence.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F

from tests.reported.comparing import outputs_agree


def reference(g, chunk, cu_seqlens=None, head_first=False):
    axis = 2 if head_first else 1
    sizes = [g.shape[axis]] if cu_seqlens is None else cu_seqlens.diff().tolist()
    segments = g.to(torch.promote_types(g.dtype, torch.float32)).split(sizes, axis)
    return torch.cat([piece.cumsum(axis) for segment in segments for piece in segment.split(chunk, axis)], axis)


def _kernel(g, chunk, cu_seqlens, head_first, fixed):
    assert g.ndim == 3 and g.numel() > 0 and g.dtype in (torch.float16, torch.bfloat16, torch.float32)
    assert chunk > 0 and chunk & (chunk - 1) == 0
    heads, total = g.shape[1:] if head_first else (g.shape[2], g.shape[1])
    if cu_seqlens is None:
        edges = range(0, len(g) * total + 1, total)
    else:
        edges = cu_seqlens.tolist()
        assert len(g) == 1 and edges[0] == 0 and edges[-1] == total and edges == sorted(edges)
    flat, out, head = g.float().flatten(), torch.zeros(g.numel()), torch.arange(heads)[:, None]
    for bos, eos in pairwise(edges):
        n = eos - bos
        if n == 0:
            continue
        token = torch.arange(n)
        if not head_first:
            at = (bos + token) * heads + head
        elif fixed and cu_seqlens is not None:
            at = head * total + bos + token
        else:
            at = bos * heads + head * n + token
        out[at] = F.pad(flat[at], (0, -n % chunk)).reshape(heads, -1, chunk).cumsum(2).flatten(1)[:, :n]
    return out.view(g.shape)


def bad(g, chunk, cu_seqlens=None, head_first=False):
    return _kernel(g, chunk, cu_seqlens, head_first, fixed=False)


def ok(g, chunk, cu_seqlens=None, head_first=False):
    return _kernel(g, chunk, cu_seqlens, head_first, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.randn(1, 256, 4), 64, torch.tensor([0, 15, 100, 256], dtype=torch.int32), False


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-4)


def trigger():
    assert _right(ok, example())
    g, chunk, cu_seqlens, _ = example()
    args = g.transpose(1, 2).contiguous(), chunk, cu_seqlens, True
    assert _right(ok, args)
    assert not _right(bad, args)
