"""linkedin/Liger-Kernel#1252: softmax raised an error for rows wider than 65536. A looping kernel existed for such
rows, but the block size was always rounded up to cover the row, and the helper that chose it refused large sizes before
the dispatch was reached. The fix caps the block and loops.

Chosen: arithmetic is in float32; the fixed loop guards against a block that is wholly minus infinity. The errors inside
the unreachable kernel are left out. Rests on the report's text alone.
"""

import torch

from tests.reported.comparing import relative_error

MAX_BLOCK = 65536


def reference(x):
    return x.float().softmax(-1).to(x.dtype)


def _block_size(cols):
    block = 1 << (cols - 1).bit_length()
    if block > MAX_BLOCK:
        raise RuntimeError(f"a row of {cols} does not fit one block")
    return block


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, fixed):
        assert x.dim() >= 1 and x.shape[-1] >= 1
        cols = x.shape[-1]
        ctx.block = MAX_BLOCK if fixed and cols > MAX_BLOCK else _block_size(cols)
        rows = x.reshape(-1, cols).float()
        top, total = torch.full((len(rows), 1), float("-inf")), torch.zeros(len(rows), 1)
        for tile in rows.split(ctx.block, 1):
            new_top = torch.maximum(top, tile.amax(1, keepdim=True))
            shift = new_top.masked_fill(new_top == float("-inf"), 0)
            total, top = total * (top - shift).exp() + (tile - shift).exp().sum(1, keepdim=True), new_top
        y = ((rows - top).exp() / total).reshape(x.shape)
        ctx.save_for_backward(y)
        return y.to(x.dtype, copy=True)

    @staticmethod
    def backward(ctx, dy):
        (y,) = ctx.saved_tensors
        dot = sum(tile.sum(-1, keepdim=True) for tile in (dy.float() * y).split(ctx.block, -1))
        return (y * (dy.float() - dot)).to(dy.dtype), None


def bad(x):
    return _Softmax.apply(x, False)


def ok(x):
    return _Softmax.apply(x, True)


def example():
    torch.manual_seed(0)
    return (torch.randn(4, 4096).bfloat16().requires_grad_(),)


def _with_grads(fn, args, **options):
    args = [a.detach().clone().requires_grad_(a.requires_grad) for a in args]
    out = fn(*args, **options)
    upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(7)).to(out.dtype)
    return (out, *torch.autograd.grad(out, [a for a in args if a.requires_grad], upstream))


def _fails(fn, *args):
    try:
        fn(*args)
    except RuntimeError:
        return True
    return False


def trigger():
    assert relative_error(_with_grads(ok, example()), _with_grads(reference, example())) < 1e-2
    args = (torch.randn(2, 70000).requires_grad_(),)
    assert relative_error(_with_grads(ok, args), _with_grads(reference, args)) < 1e-4
    assert _fails(bad, *args)
