"""fla-org/flash-linear-attention#1095: the scalar chunk cumsum gets its reverse scan as the chunk's total minus the
forward scan plus the element. In fp32 a small tail is lost when large values precede it.

Chosen: the chunk-local kernel on [batch, time, heads], without a scale.
"""

import torch

from tests.reported.comparing import outputs_agree


def reference(g, chunk_size, reverse):
    chunks = g.to(torch.promote_types(g.dtype, torch.float32)).split(chunk_size, 1)
    return torch.cat([c.flip(1).cumsum(1).flip(1) if reverse else c.cumsum(1) for c in chunks], 1)


def _kernel(g, chunk_size, reverse, fixed):
    assert g.ndim == 3 and g.dtype in (torch.float16, torch.bfloat16, torch.float32)
    assert chunk_size > 0 and chunk_size & (chunk_size - 1) == 0
    batch, time, heads = g.shape
    padded = torch.nn.functional.pad(g.float(), (0, 0, 0, -time % chunk_size))
    tiles = padded.reshape(batch, padded.shape[1] // chunk_size, chunk_size, heads)
    if not reverse:
        out = tiles.cumsum(2)
    elif fixed:
        out = tiles.flip(2).cumsum(2).flip(2)
    else:
        out = tiles.sum(2, keepdim=True) - tiles.cumsum(2) + tiles
    return out.flatten(1, 2)[:, :time]


def bad(g, chunk_size, reverse):
    return _kernel(g, chunk_size, reverse, fixed=False)


def ok(g, chunk_size, reverse):
    return _kernel(g, chunk_size, reverse, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.randn(2, 256, 4), 64, True


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-5)


def trigger():
    assert _right(ok, example())
    g = torch.ones(1, 64, 1)
    g[:, :32] = 1e8
    args = g, 64, True
    assert _right(ok, args)
    assert not _right(bad, args)
