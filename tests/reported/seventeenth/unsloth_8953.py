"""unslothai/unsloth#8953: the blockwise fp8 linear layer crashed on valid weights once it took the FBGEMM path. That
kernel implements only blocks of 128, input widths divisible by 16 and output widths divisible by 8, and the wrapper
sent it every shape. The backward pass also assumed blocks of 128, which the crash had kept hidden.

Chosen: follows the faulty source and the fix's description. The activations are not quantised, so that the twin can
match the reference up to rounding. The bias and the handling of transposed scales are left out.
"""

import torch

from tests.reported.comparing import is_near, raises_a, with_gradients


def _dequantize(weight, scale, block_size):
    rows, columns = (torch.arange(n) // size for n, size in zip(weight.shape, block_size))
    return weight.float() * scale.float()[rows][:, columns]


def reference(x, weight, weight_scale, block_size=(128, 128)):
    return (x.float() @ _dequantize(weight, weight_scale, block_size).T).to(x.dtype)


def _blockwise_gemm(x, weight, scale, block_size):
    n, k = weight.shape
    if tuple(block_size) != (128, 128):
        raise RuntimeError("the blockwise GEMM is built for blocks of 128 only")
    if k % 16 or n % 8:
        raise RuntimeError("the blockwise GEMM has no implementation for this alignment")
    acc = torch.zeros(*x.shape[:-1], n)
    for start in range(0, k, 128):
        columns = slice(start, start + 128)
        tile = weight[:, columns].float() * scale[torch.arange(n) // 128, start // 128].float()[:, None]
        acc += x[..., columns].float() @ tile.T
    return acc


class _BlockLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, scale, block_size, fixed):
        assert weight.dim() == 2 and x.dim() > 0 and x.shape[-1] == weight.shape[1]
        if tuple(scale.shape) != tuple(-(-n // size) for n, size in zip(weight.shape, block_size)):
            raise ValueError("the scales do not tile the weight")
        ctx.save_for_backward(weight, scale)
        ctx.block_size = block_size if fixed else (128, 128)
        supported = tuple(block_size) == (128, 128) and weight.shape[0] % 8 == 0 and weight.shape[1] % 16 == 0
        if fixed and not supported:
            return (x.float() @ _dequantize(weight, scale, block_size).T).to(x.dtype)
        return _blockwise_gemm(x, weight, scale, block_size).to(x.dtype)

    @staticmethod
    def backward(ctx, d_out):
        d_x = d_out.float() @ _dequantize(*ctx.saved_tensors, ctx.block_size)
        return d_x.to(d_out.dtype), None, None, None, None


def bad(x, weight, weight_scale, block_size=(128, 128)):
    return _BlockLinear.apply(x, weight, weight_scale, block_size, False)


def ok(x, weight, weight_scale, block_size=(128, 128)):
    assert len(block_size) == 2 and min(block_size) > 0
    assert not weight.requires_grad and not weight_scale.requires_grad, "the quantised weight is frozen"
    return _BlockLinear.apply(x, weight, weight_scale, block_size, True)


def _inputs(n, k, block=128):
    x = torch.randn(16, k, dtype=torch.bfloat16, requires_grad=True)
    weight = (torch.randn(n, k) * 64).to(torch.float8_e4m3fn)
    return x, weight, (torch.rand(-(-n // block), -(-k // block)) + 0.5) / 1024


def example():
    torch.manual_seed(0)
    return _inputs(256, 256)


def trigger():
    args = example()
    unsupported = (_inputs(250, 256), _inputs(256, 200), (*_inputs(256, 256, 64), (64, 64)))
    for case in (args, *unsupported):
        assert all(is_near(a, b, 1e-2) for a, b in zip(with_gradients(ok, case), with_gradients(reference, case)))
    assert all(raises_a(RuntimeError, bad, *case) for case in unsupported)
