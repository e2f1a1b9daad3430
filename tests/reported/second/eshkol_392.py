"""tsotchke/eshkol#392: embedding's backward has no access to the indices and adds every gradient into row 0.

Chosen: the rule as it first was, before it was changed to refuse; fp32 in place of the project's fp64.
"""

import torch
import torch.nn.functional as F

cell = {"dtype": "fp32", "autocast": "off"}


def reference(indices, weight):
    return F.embedding(indices, weight)


def example(tokens=16, vocabulary=100, width=32):
    return torch.randint(vocabulary, (tokens,)), torch.randn(vocabulary, width, requires_grad=True)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx, indices, weight, faulty):
        ctx.save_for_backward(indices)
        ctx.shape, ctx.faulty = weight.shape, faulty
        return weight[indices]

    @staticmethod
    def backward(ctx, dy):
        rows = ctx.saved_tensors[0].flatten()
        dy, dw = dy.reshape(len(rows), ctx.shape[1]), dy.new_zeros(ctx.shape)
        if ctx.faulty:
            rows = torch.zeros_like(rows)
        return None, dw.index_add_(0, rows, dy), None


def _kernel(faulty, indices, weight):
    with torch.autocast("cpu", enabled=False):
        return _Lookup.apply(indices, weight.float(), faulty).to(weight.dtype)


def bad(indices, weight):
    return _kernel(True, indices, weight)


def ok(indices, weight):
    return _kernel(False, indices, weight)


def trigger():
    torch.manual_seed(0)
    indices, weight = torch.tensor([2, 0, 2, 3]), torch.randn(5, 4, requires_grad=True)
    grad = lambda f: torch.autograd.grad(f(indices, weight).sum(), weight)[0]
    assert torch.equal(grad(ok), grad(reference))
    assert (grad(bad)[0] == 4).all() and not grad(bad)[1:].any()
