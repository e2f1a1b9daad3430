"""ROCm/aiter#5261: the preshuffled FP4 matmul plans its splits from K counted in elements, while its pointers and its
bound count bytes of two elements. Every split covers twice its share, and the later half of them read past the end of
the activations.

Chosen: operands are not shuffled; four splits are used for at most 32 rows when K is a multiple of 1024, in place of
the table of tuned shapes; the memory fault is an IndexError.
"""

import torch

from tests.reported.comparing import outputs_agree

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def _decode(packed, scales):
    values = FP4[torch.stack([packed & 15, packed >> 4], -1).flatten(-2).long()]
    return values * torch.exp2(scales.float() - 127).repeat_interleave(32, -1)


def reference(x, x_scales, w, w_scales):
    return (_decode(x, x_scales).double() @ _decode(w, w_scales).double().T).bfloat16()


def _load(packed, scales, first, span):
    row = torch.arange(len(packed))[:, None]
    values = packed.flatten()[row * packed.shape[1] + first + torch.arange(span)]
    return _decode(values, scales.flatten()[row * scales.shape[1] + first // 16 + torch.arange(span // 16)])


def _kernel(x, x_scales, w, w_scales, fixed):
    assert all(a.ndim == 2 and a.dtype == torch.uint8 and a.numel() > 0 for a in (x, x_scales, w, w_scales))
    row_bytes = x.shape[1]
    assert w.shape[1] == row_bytes and row_bytes % 16 == 0 and (x_scales < 255).all() and (w_scales < 255).all()
    assert x_scales.shape == (len(x), row_bytes // 16) and w_scales.shape == (len(w), row_bytes // 16)
    splits = 4 if len(x) <= 32 and row_bytes % 512 == 0 else 1
    planned = row_bytes if fixed or splits == 1 else 2 * row_bytes
    span, acc = planned // splits, torch.zeros(len(x), len(w))
    for first in range(0, planned, span):
        acc += _load(x, x_scales, first, span) @ _load(w, w_scales, first, span).T
    return acc.bfloat16()


def bad(x, x_scales, w, w_scales):
    return _kernel(x, x_scales, w, w_scales, fixed=False)


def ok(x, x_scales, w, w_scales):
    return _kernel(x, x_scales, w, w_scales, fixed=True)


def _packed(*shape):
    *lead, depth = shape
    return torch.randint(256, (*lead, depth // 2)).byte(), torch.randint(122, 127, (*lead, depth // 32)).byte()


def example():
    torch.manual_seed(0)
    return *_packed(64, 512), *_packed(128, 512)


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-2)


def trigger():
    assert _right(ok, example())
    args = *_packed(16, 2048), *_packed(128, 2048)
    assert _right(ok, args)
    try:
        bad(*args)
    except IndexError:
        return
    raise AssertionError("the faulty kernel ran to its end")
