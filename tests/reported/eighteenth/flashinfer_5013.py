"""flashinfer-ai/flashinfer#5013: silu_and_mul died of a misaligned address at a width of 3420. It always used 16-byte
vectors, though the second half of a row starts at element d. The wrapper checked only that the whole row of 2d elements
was a multiple of 16 bytes. The fix picks the widest vector that divides d.

Chosen: a misaligned vector access raises RuntimeError; the wrapper copies an input that is not packed or whose base is
not aligned. Rests on the report's text alone.
"""

import math

import torch

from tests.reported.comparing import relative_error


def reference(x):
    gate, up = x.float().chunk(2, -1)
    return (torch.nn.functional.silu(gate) * up).to(x.dtype)


def _vectors(starts, count, vec):
    """Element offsets of `count` vectors after each start, each of which must be aligned to its own size."""
    first = starts[:, None] + torch.arange(count) * vec
    if (first % vec).any():
        raise RuntimeError("misaligned address")
    return (first[..., None] + torch.arange(vec)).flatten(1)


def _launch(x, vec):
    d = x.shape[-1] // 2
    if not x.is_contiguous() or x.storage_offset() * x.element_size() % 16:
        x = x.clone(memory_format=torch.contiguous_format)
    flat, row = x.view(-1), torch.arange(x.numel() // (2 * d))
    out = torch.empty(len(row) * d, dtype=x.dtype)
    for begin, count, width in ((0, d // vec, vec), (d - d % vec, d % vec, 1)):
        gate = flat[_vectors(row * 2 * d + begin, count, width)].float()
        up = flat[_vectors(row * 2 * d + d + begin, count, width)].float()
        out[_vectors(row * d + begin, count, width)] = (gate * gate.sigmoid() * up).to(x.dtype)
    return out.view(*x.shape[:-1], d)


def bad(x):
    assert x.shape[-1] > 0 and x.shape[-1] * x.element_size() % 16 == 0
    return _launch(x, 16 // x.element_size())


def ok(x):
    assert x.shape[-1] > 0 and x.shape[-1] % 2 == 0
    return _launch(x, math.gcd(16 // x.element_size(), x.shape[-1] // 2))


def example():
    torch.manual_seed(0)
    return (torch.randn(2, 8, 2 * 256).half(),)


def _fails(fn, *args):
    try:
        fn(*args)
    except RuntimeError:
        return True
    return False


def trigger():
    assert relative_error(ok(*example()), reference(*example())) < 2e-3
    x = torch.randn(1, 4, 2 * 3420).half()
    assert relative_error(ok(x), reference(x)) < 2e-3
    assert _fails(bad, x)
