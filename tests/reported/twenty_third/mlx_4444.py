"""ml-explore/mlx#4444 (fix in #4446): a slice that selects one element has its stride simplified to 1 but keeps its
end. The gradient works the region out again from these, so it is spread over the whole span, or lost if the stride was
negative. The fix narrows the end as well.

Chosen: a slice of the first axis.
"""

import torch

from tests.reported.comparing import relative_error, with_gradients


def reference(x, start, stop, step):
    return x[torch.tensor(range(len(x))[start:stop:step], dtype=torch.long)]


def _region(start, stop, step):
    return start + step * torch.arange(len(range(start, stop, step)))


class _Slice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, start, stop, step, fixed):
        assert x.ndim > 0 and step != 0
        start, stop, step = slice(start, stop, step).indices(len(x))
        rows = _region(start, stop, step)
        if len(rows) == 1:
            step = 1
            if fixed:
                stop = start + 1
        ctx.stored, ctx.shape = (start, stop, step), x.shape
        return x[rows]

    @staticmethod
    def backward(ctx, grad):
        dx, rows = grad.new_zeros(ctx.shape), _region(*ctx.stored)
        dx[rows] = grad.expand(len(rows), *ctx.shape[1:])
        return dx, None, None, None, None


def bad(x, start, stop, step):
    return _Slice.apply(x, start, stop, step, False)


def ok(x, start, stop, step):
    return _Slice.apply(x, start, stop, step, True)


def example():
    torch.manual_seed(0)
    return torch.randn(16, 8, requires_grad=True), 0, 16, 2


def trigger():
    single = torch.randn(2, 3, generator=torch.Generator().manual_seed(0), requires_grad=True), 0, 2, 2
    for args in (example(), single):
        assert relative_error(with_gradients(ok, args), with_gradients(reference, args)) < 1e-6
    assert relative_error(with_gradients(bad, single), with_gradients(reference, single)) > 0.05
