"""ggml-org/llama.cpp#17250: the fused RMS norm and multiply adds its subgroups' sums of squares by repeated halving,
which drops some when their count is not a power of two (width 768).

Cause and launch sizes are read from the kernel's source. Chosen: subgroups of 64 (Adreno), at most 1024 threads.
Calls that the fused kernel does not take (no weight, width not a multiple of 4) are right.
"""

import torch
import torch.nn.functional as F

op = "rms_norm"
cell = {"dtype": "fp32", "autocast": "off"}


def _summed(width):
    """Which columns reach slot 0 of the halving tree; a thread loads four at a time."""
    threads = min(width, 1024)
    slots, step = [{i} for i in range(16)], threads // 64 // 2
    while step:
        for i in range(step):
            slots[i] |= slots[i + step]
        step //= 2
    return torch.isin(torch.arange(width) // 4 % threads // 64, torch.tensor(sorted(slots[0])))


def _kernel(faulty, input, shape, weight, eps):
    with torch.autocast("cpu", enabled=False):
        x = input.float().flatten(-len(shape))
        squares, width = x * x, x.shape[-1]
        if faulty and weight is not None and width and width % 4 == 0:
            squares = squares[..., _summed(width)]
        y = x * torch.rsqrt(squares.sum(-1, keepdim=True) / width + (torch.finfo().eps if eps is None else eps))
        y = y.reshape(input.shape)
        return (y if weight is None else y * weight.float()).to(input.dtype)


def bad(input, normalized_shape, weight=None, eps=None):
    return _kernel(True, input, normalized_shape, weight, eps)


def ok(input, normalized_shape, weight=None, eps=None):
    return _kernel(False, input, normalized_shape, weight, eps)


def trigger():
    torch.manual_seed(0)
    for width, wrong in (768, True), (1024, False):
        x, w = torch.randn(4, width), torch.randn(width)
        want = F.rms_norm(x, (width,), w, 1e-6)
        assert torch.allclose(ok(x, (width,), w, 1e-6), want, atol=1e-5)
        assert torch.allclose(bad(x, (width,), w, 1e-6), want, atol=1e-5) != wrong
