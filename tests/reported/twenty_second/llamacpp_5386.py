"""ggml-org/llama.cpp#5386: when a weight's rows are split between GPUs, the main one writes straight into the full
result. The quantised matrix-vector kernel stepped from one batch entry to the next by its own share of the rows and not
by the result's height, so batches of 2 to 4 landed in the wrong place.

Chosen: Q8_0 weights and unquantised activations; the number of devices is an argument, 1 by default, with even shares
and the first as the main one; the other shares are copied in afterwards; batches over 4 take a sound kernel.
Rests on the report's text alone.
"""

import torch

from tests.reported.comparing import relative_error


def reference(codes, scales, x, devices=1):
    weight = codes.float() * scales.float().repeat_interleave(32, 1)
    return (x.float() @ weight.T).to(x.dtype)


def _kernel(codes, scales, x, devices, fixed):
    rows, k = codes.shape
    batch = len(x)
    assert k % 32 == 0 and scales.shape == (rows, k // 32) and x.shape == (batch, k) and 1 <= devices <= rows
    out = torch.empty(batch, rows, dtype=x.dtype)
    for device in range(devices):
        lo, hi = rows * device // devices, rows * (device + 1) // devices
        blocks = codes[lo:hi].float().unflatten(1, (-1, 32)) * scales[lo:hi].float()[..., None]
        share = torch.einsum("rbi,nbi->nr", blocks, x.float().unflatten(1, (-1, 32)))
        if device == 0:
            stride = rows if fixed or batch > 4 else hi
            out.as_strided((batch, hi), (stride, 1)).copy_(share)
        else:
            out[:, lo:hi] = share
    return out


def bad(codes, scales, x, devices=1):
    return _kernel(codes, scales, x, devices, False)


def ok(codes, scales, x, devices=1):
    return _kernel(codes, scales, x, devices, True)


def example():
    torch.manual_seed(0)
    codes = torch.randint(-127, 128, (16, 256), dtype=torch.int8)
    return codes, (torch.rand(16, 8) / 127).half(), torch.randn(4, 256)


def trigger():
    split = (*example(), 2)
    assert relative_error(bad(*split), reference(*split)) > 0.1
    for args in (example(), split):
        assert relative_error(ok(*args), reference(*args)) < 1e-5
