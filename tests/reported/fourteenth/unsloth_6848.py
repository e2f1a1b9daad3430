"""unslothai/unsloth#6848: the block-quantised fp8 linear layer raises on scales stored as e8m0, and on a hidden size
that is not a whole number of blocks. Its backward also dequantises with square blocks of 128 whatever the real block
size, which picks the wrong scales for the input's gradient.

Chosen: bf16 activations, which are checked for divisibility but not rounded to fp8; the block size as two arguments; a
read past the end of the scales gives the last one.
"""

import torch

from tests.reported.comparing import outputs_agree, raises


def reference(x, weight, scale, block_rows, block_cols):
    wide = torch.promote_types(x.dtype, torch.float32)
    rows, cols = weight.shape
    full = scale.to(wide).repeat_interleave(block_rows, 0).repeat_interleave(block_cols, 1)[:rows, :cols]
    return (x.to(wide) @ (weight.to(wide) * full).detach().T).to(x.dtype)


def _dequantise(weight, scale, block_rows, block_cols):
    rows, cols = weight.shape
    at = (torch.arange(rows) // block_rows)[:, None] * -(-cols // block_cols) + torch.arange(cols) // block_cols
    return weight.float() * scale.float().flatten()[at.clamp_max(scale.numel() - 1)]


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, scale, block, fixed):
        if not fixed and scale.dtype != torch.float32:
            raise TypeError(f"the kernel has no type for {scale.dtype}")
        if not fixed:
            assert x.shape[-1] % block[1] == 0
        ctx.save_for_backward(weight, scale)
        ctx.block, ctx.fixed = block, fixed
        return (x.float() @ _dequantise(weight, scale, *block).T).to(x.dtype)

    @staticmethod
    def backward(ctx, dy):
        weight, scale = ctx.saved_tensors
        block = ctx.block if ctx.fixed else (128, 128)
        if not ctx.fixed and scale.shape[1] == 1 and len(scale) > 1:  # one column is taken for a scale a row
            if len(scale) != len(weight):
                raise ValueError("the scales do not match the rows")
            block = 1, weight.shape[1]
        return (dy.float() @ _dequantise(weight, scale, *block)).to(dy.dtype), None, None, None, None


def _kernel(x, weight, scale, block_rows, block_cols, fixed):
    assert weight.ndim == 2 and weight.numel() > 0 and weight.dtype == torch.float8_e4m3fn
    assert x.ndim >= 1 and x.shape[-1] == weight.shape[1] and x.dtype == torch.bfloat16
    assert block_rows > 0 and block_cols > 0 and scale.dtype in (torch.float32, torch.float8_e8m0fnu)
    assert scale.shape == (-(-weight.shape[0] // block_rows), -(-weight.shape[1] // block_cols))
    return _Linear.apply(x, weight, scale, (block_rows, block_cols), fixed)


def _layer(rows, cols, block_rows, block_cols):
    weight = torch.randn(rows, cols).to(torch.float8_e4m3fn)
    scale = 0.02 + 0.1 * torch.rand(-(-rows // block_rows), -(-cols // block_cols))
    return torch.randn(4, cols).bfloat16().requires_grad_(), weight, scale, block_rows, block_cols


def bad(x, weight, scale, block_rows, block_cols):
    return _kernel(x, weight, scale, block_rows, block_cols, fixed=False)


def ok(x, weight, scale, block_rows, block_cols):
    return _kernel(x, weight, scale, block_rows, block_cols, fixed=True)


def example():
    torch.manual_seed(0)
    return _layer(256, 256, 128, 128)


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-2, atol=1e-3)


def trigger():
    assert _right(ok, example())
    args = _layer(200, 200, 128, 128)
    assert _right(ok, args)
    assert raises(bad, args)
    x, weight, scale, *block = example()
    args = x, weight, scale.to(torch.float8_e8m0fnu), *block
    assert _right(ok, args)
    assert raises(bad, args)
    args = _layer(256, 256, 128, 64)
    want, good, wrong = (torch.autograd.grad(f(*args).sum(), args[0])[0].float() for f in (reference, ok, bad))
    assert torch.allclose(good, want, rtol=1e-2, atol=1e-3)
    assert not torch.allclose(wrong, want, rtol=1e-1, atol=1e-2)
