"""flashinfer-ai/flashinfer#718: the fused residual add and RMSNorm failed to launch at a hidden size of 16384. It needs
shared memory in proportion to the row, which at that size is more than the 48 KB that a kernel gets unless it asks.

Chosen: shared memory holds the row in float32 and one partial sum per warp; the fixed version asks for what it needs,
up to 227 KB; a refused launch raises RuntimeError; the two updated tensors are also returned. Rests on the report's
text alone.
"""

import math

import torch

from tests.reported.comparing import relative_error

DEFAULT_SHARED, DEVICE_SHARED = 48 * 1024, 227 * 1024
in_place = ["x", "residual"]


def reference(x, residual, weight, eps=1e-6):
    total = x.float() + residual.float()
    residual.copy_(total)
    x.copy_(total * torch.rsqrt(total.square().mean(-1, keepdim=True) + eps) * weight.float())
    return x, residual


def _launch(x, residual, weight, eps, fixed):
    assert x.dim() == 2 and x.shape == residual.shape and weight.shape == x.shape[1:] and x.shape[1] > 0
    assert x.dtype == residual.dtype == weight.dtype
    rows, d = x.shape
    vec = math.gcd(16 // x.element_size(), d)
    warps = -(-min(1024, d // vec) // 32)
    needed = 4 * (-(-warps // 4) * 4 + d)
    assert needed <= DEVICE_SHARED
    allowed = needed if fixed else DEFAULT_SHARED
    if needed > allowed:
        raise RuntimeError("kernel launch failed: invalid argument")
    shared = x.float() + residual.float()
    residual.copy_(shared)
    step = warps * 32 * vec
    squares = torch.nn.functional.pad(shared.square(), (0, -d % step))
    per_warp = squares.reshape(rows, -(-d // step), warps, 32 * vec).sum((1, 3))
    x.copy_(shared * torch.rsqrt(per_warp.sum(1, keepdim=True) / d + eps) * weight.float())
    return x, residual


def bad(x, residual, weight, eps=1e-6):
    return _launch(x, residual, weight, eps, False)


def ok(x, residual, weight, eps=1e-6):
    return _launch(x, residual, weight, eps, True)


def _inputs(d):
    torch.manual_seed(0)
    return torch.randn(8, d).half(), torch.randn(8, d).half(), torch.randn(d).half()


def example():
    return _inputs(1024)


def _fails(fn, *args):
    try:
        fn(*args)
    except RuntimeError:
        return True
    return False


def trigger():
    assert relative_error(ok(*example()), reference(*example())) < 2e-3
    assert relative_error(ok(*_inputs(16384)), reference(*_inputs(16384))) < 2e-3
    assert _fails(bad, *_inputs(16384))
