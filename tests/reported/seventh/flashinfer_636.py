"""flashinfer-ai/flashinfer#636: fused add and RMS norm keeps the row in shared memory right after one float per warp.
When the number of warps is not a multiple of the vector width, the vector stores are misaligned and the kernel
faults.

Chosen: the hardware fault is a RuntimeError, raised by the alignment rule for vector stores; the failing hidden size
is 3584, which gives 14 warps.
"""

import math

import torch
import torch.nn.functional as F

in_place = ["x", "residual"]


def reference(x, residual, weight, eps=1e-6):
    residual += x
    x.copy_(F.rms_norm(residual, weight.shape, weight, eps))
    return x, residual


def _store_vectors(shared, offset, values, width):
    if offset * 4 % min(16, width * 4):
        raise RuntimeError("misaligned address")
    shared[:, offset : offset + values.shape[1]] = values


def _kernel(x, residual, weight, eps, fixed):
    rows, d = x.shape
    assert residual.shape == x.shape and weight.shape == (d,)
    width = math.gcd(16 // x.element_size(), d)
    warps = -(-min(1024, d // width) // 32)
    offset = -(-warps // 4) * 4 if fixed else warps
    shared, summed = torch.zeros(rows, offset + d), x.float() + residual.float()
    residual.copy_(summed)
    _store_vectors(shared, offset, summed, width)
    squares = F.pad(summed.square(), (0, -d % (warps * 32 * width)))
    shared[:, :warps] = squares.unflatten(1, (-1, warps, 32 * width)).sum((1, 3))
    scale = (shared[:, :warps].sum(1, keepdim=True) / d + eps).rsqrt()
    x.copy_(shared[:, offset:] * scale * weight.float())
    return x, residual


def bad(x, residual, weight, eps=1e-6):
    return _kernel(x, residual, weight, eps, fixed=False)


def ok(x, residual, weight, eps=1e-6):
    return _kernel(x, residual, weight, eps, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.randn(8, 1024).half(), torch.randn(8, 1024).half(), torch.randn(1024).half()


def trigger():
    report = tuple(torch.randn(shape).half() for shape in ((2, 3584), (2, 3584), (3584,)))
    for args in (example(), report):
        for got, want in zip(ok(*(a.clone() for a in args)), reference(*(a.double() for a in args))):
            assert torch.allclose(got.double(), want, rtol=2e-3, atol=1e-3)
    try:
        bad(*report)
    except RuntimeError:
        return
    raise AssertionError("bad did not raise")
