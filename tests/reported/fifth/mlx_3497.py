"""ml-explore/mlx#3497: the split-K quantised vector-matrix product steps from one row of x to the next by the length
of its own slice of K, not by all of K, so every row but the first reads the wrong values.

Chosen: 8-bit weights, one to a byte, in groups of 64; no batch axes; partial sums in fp32.
"""

import torch

GROUP = 64


def reference(x, codes, scales, biases):
    weight = codes.to(x.dtype) * scales.repeat_interleave(GROUP, 1) + biases.repeat_interleave(GROUP, 1)
    return x @ weight


def _qvm(x, codes, scales, biases, fixed):
    rows, depth = x.shape
    cols = codes.shape[1]
    assert x.dtype == scales.dtype == biases.dtype and x.dtype in (torch.float16, torch.bfloat16, torch.float32)
    assert codes.dtype == torch.uint8 and len(codes) == depth > 0 and cols % GROUP == 0
    assert scales.shape == biases.shape == (depth, cols // GROUP)
    splits = 1 if depth < 1024 else 8 if depth <= 8192 else 32
    step = -(-depth // splits)
    flat, acc = x.float().flatten(), torch.zeros(rows, cols)
    for first in range(0, depth, step):
        size = min(step, depth - first)
        part = slice(first, first + size)
        groups = codes[part].float().reshape(size, cols // GROUP, GROUP)
        weight = (groups * scales[part, :, None].float() + biases[part, :, None].float()).flatten(1)
        row_stride = depth if fixed else size
        acc += flat[first + torch.arange(rows)[:, None] * row_stride + torch.arange(size)] @ weight
    return acc.to(x.dtype)


def bad(x, codes, scales, biases):
    return _qvm(x, codes, scales, biases, False)


def ok(x, codes, scales, biases):
    return _qvm(x, codes, scales, biases, True)


def example():
    weight = 0.1 * torch.randn(2048, 128 // GROUP, GROUP)
    biases, top = weight.aminmax(dim=-1)
    scales = (top - biases) / 255
    codes = ((weight - biases[..., None]) / scales[..., None]).round().to(torch.uint8).flatten(1)
    return 0.1 * torch.randn(1, 2048), codes, scales, biases


def trigger():
    def right(kernel, x, codes, scales, biases):
        want = reference(x.double(), codes, scales.double(), biases.double())
        return torch.allclose(kernel(x, codes, scales, biases).double(), want, atol=1e-4)

    torch.manual_seed(0)
    x, *weight = example()
    assert right(ok, x, *weight)
    x = 0.1 * torch.randn(3, 2048)
    assert right(ok, x, *weight) and not right(bad, x, *weight)
