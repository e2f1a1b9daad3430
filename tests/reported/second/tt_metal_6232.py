"""tenstorrent/tt-metal#6232: embedding's backward assumes that the indices are unique, so a repeated index does not
get the sum of its gradients.

Chosen: the last occurrence's gradient is the one kept.
"""

import torch
import torch.nn.functional as F

cell = {"dtype": "bf16", "autocast": "off"}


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
            last = list({row: i for i, row in enumerate(rows.tolist())}.values())
            rows, dy = rows[last], dy[last]
        return None, dw.index_add_(0, rows, dy), None


def _kernel(faulty, indices, weight):
    with torch.autocast("cpu", enabled=False):
        return _Lookup.apply(indices, weight.float(), faulty).to(weight.dtype)


def bad(indices, weight):
    return _kernel(True, indices, weight)


def ok(indices, weight):
    return _kernel(False, indices, weight)


def trigger():
    indices, weight = torch.zeros(32, dtype=torch.long), torch.ones(32, 32).bfloat16().requires_grad_()
    grad = lambda f: torch.autograd.grad(f(indices, weight).sum(), weight)[0]
    assert torch.equal(grad(ok), grad(reference)) and (grad(ok)[0] == 32).all()
    assert (grad(bad)[0] == 1).all()
