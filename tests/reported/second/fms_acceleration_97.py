"""foundation-model-stack/fms-acceleration#97: the fused LoRA layer applies dropout to the adapter's input, but leaves
it out of the input's gradient.

Chosen: fp16; an unquantised base weight; the dropout mask is an argument, so that the op is deterministic.
"""

import torch

cell = {"dtype": "fp16", "autocast": "off"}


def reference(x, weight, a, b, keep, p=0.1, scaling=2.0):
    return x @ weight.T + (x * keep / (1 - p)) @ a.T @ b.T * scaling


def example(rows=16, width=64, out=32, rank=8):
    shapes = (out, width), (rank, width), (out, rank)
    weight, a, b = (torch.randn(shape) * shape[1] ** -0.5 for shape in shapes)
    x = torch.randn(rows, width, requires_grad=True)
    return x, weight, a.requires_grad_(), b.requires_grad_(), torch.rand(rows, width) >= 0.1


class _Drop(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor, faulty):
        ctx.factor = 1 if faulty else factor
        return x * factor

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.factor, None, None


def _kernel(faulty, x, weight, a, b, keep, p, scaling):
    with torch.autocast("cpu", enabled=False):
        wide = x.float()
        dropped = _Drop.apply(wide, keep.float() / (1 - p), faulty)
        return (wide @ weight.float().T + dropped @ a.float().T @ b.float().T * scaling).to(x.dtype)


def bad(x, weight, a, b, keep, p=0.1, scaling=2.0):
    return _kernel(True, x, weight, a, b, keep, p, scaling)


def ok(x, weight, a, b, keep, p=0.1, scaling=2.0):
    return _kernel(False, x, weight, a, b, keep, p, scaling)


def trigger():
    torch.manual_seed(0)
    *args, keep = example()
    args = [t.half() for t in args]
    (want,) = torch.autograd.grad(reference(*(t.double() for t in args), keep).sum(), args[0])
    error = lambda f: (torch.autograd.grad(f(*args, keep).sum(), args[0])[0] - want).abs().max()
    assert error(ok) < 1e-2 and error(bad) > 0.1
