"""ggml-org/llama.cpp#13607: the Vulkan quantised matmul has only fp16 accumulators and ignores a request for fp32
precision. GLM4's large activations push sums past 65504, and the fp32 result holds infinities.

Chosen: 8-bit weights with one scale for each 32; fp32 precision is always requested; the accumulator is rounded after
each block of 32, and the operands stay in fp32.
"""

import torch

BLOCK = 32


def reference(codes, scales, x):
    return x @ (codes.to(x.dtype) * scales.to(x.dtype).repeat_interleave(BLOCK, 1)).T


def _kernel(codes, scales, x, fixed):
    assert codes.dtype == torch.int8 and scales.dtype == torch.float16 and x.dtype == torch.float32
    assert x.ndim == codes.ndim == 2 and x.shape[1] == codes.shape[1] and x.shape[1] % BLOCK == 0
    assert scales.shape == (len(codes), x.shape[1] // BLOCK)
    acc = torch.zeros(len(x), len(codes), dtype=torch.float32 if fixed else torch.float16)
    for i in range(scales.shape[1]):
        depth = slice(i * BLOCK, (i + 1) * BLOCK)
        tile = codes[:, depth].float() * scales[:, i, None].float()
        acc = (acc.float() + x[:, depth] @ tile.T).to(acc.dtype)
    return acc.float()


def bad(codes, scales, x):
    return _kernel(codes, scales, x, fixed=False)


def ok(codes, scales, x):
    return _kernel(codes, scales, x, fixed=True)


def example():
    torch.manual_seed(0)
    codes = torch.randint(-127, 128, (16, 256), dtype=torch.int8)
    return codes, ((0.9 + 0.1 * torch.rand(16, 8)) / 127).half(), 2 * torch.rand(9, 256) - 1


def _right(kernel, args):
    want = reference(args[0], args[1].double(), args[2].double())
    return (kernel(*args) - want).abs().max() < 5e-3 * want.abs().max()


def trigger():
    assert _right(ok, example())
    codes, scales, x = example()
    args = codes, scales, x * 10000
    assert _right(ok, args)
    assert not _right(bad, args)
