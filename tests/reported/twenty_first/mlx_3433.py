"""ml-explore/mlx#3433: the gradient of a product multiplied the cotangent by the product of the other elements
without conjugating it. Real inputs were unaffected; complex ones got a wrong gradient.

Chosen: one axis; half precision is multiplied in float32; the example is real.
"""

import torch

from tests.reported.comparing import relative_error


def _wide(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def reference(x, axis):
    return _wide(x).prod(axis).to(x.dtype)


def _before(rows):
    """For each element, the product of those to its left."""
    return torch.cat([torch.ones_like(rows[..., :1]), rows[..., :-1].cumprod(-1)], -1)


class _Prod(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, axis, fixed):
        assert x.is_floating_point() or x.is_complex()
        ctx.save_for_backward(x)
        ctx.axis, ctx.fixed = axis, fixed
        return _wide(x).prod(axis).to(x.dtype)

    @staticmethod
    def backward(ctx, cotangent):
        (x,) = ctx.saved_tensors
        rows = _wide(x).movedim(ctx.axis, -1)
        others = _before(rows) * _before(rows.flip(-1)).flip(-1)
        grad = (others.conj() if ctx.fixed else others) * cotangent[..., None]
        return grad.movedim(-1, ctx.axis).to(x.dtype), None, None


def bad(x, axis):
    return _Prod.apply(x, axis, False)


def ok(x, axis):
    return _Prod.apply(x, axis, True)


def example():
    torch.manual_seed(0)
    return torch.randn(4, 6, requires_grad=True), 1


def _with_grads(f, args):
    outs = f(*args)
    outs = outs if isinstance(outs, tuple) else (outs,)
    torch.manual_seed(1)
    cotangents = [torch.randn(o.shape, dtype=o.dtype) for o in outs]
    return *outs, *torch.autograd.grad(outs, [a for a in args if torch.is_tensor(a)], cotangents)


def trigger():
    z = (torch.randn(3, 20, dtype=torch.complex64, requires_grad=True), 0)
    for args in (example(), z):
        assert relative_error(_with_grads(ok, args), _with_grads(reference, args)) < 1e-5
    assert relative_error(_with_grads(bad, z), _with_grads(reference, z)) > 0.1
