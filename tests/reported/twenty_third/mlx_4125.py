"""ml-explore/mlx#4125: einsum's batched product broadcast the contracted axes but not the batch axes, and took the
output's batch sizes from the first operand. When that one has size 1 and the other does not, the last reshape fails.
The fix broadcasts the batch axes too.

Chosen: the equation is fixed as "bij,bjk->bik".
"""

import torch

from tests.reported.comparing import raises, relative_error


def reference(a, b):
    return torch.einsum("bij,bjk->bik", a, b)


def _kernel(a, b, fixed):
    assert a.ndim == b.ndim == 3
    assert all(m == n or 1 in (m, n) for m, n in ((a.shape[0], b.shape[0]), (a.shape[2], b.shape[1])))
    (depth,) = torch.broadcast_shapes(a.shape[2:], b.shape[1:2])
    a, b = a.expand(-1, -1, depth), b.expand(-1, depth, -1)
    if fixed:
        (batch,) = torch.broadcast_shapes(a.shape[:1], b.shape[:1])
        a, b = a.expand(batch, -1, -1), b.expand(batch, -1, -1)
    return (a @ b).reshape(a.shape[0], a.shape[1], b.shape[2])


def bad(a, b):
    return _kernel(a, b, False)


def ok(a, b):
    return _kernel(a, b, True)


def example():
    torch.manual_seed(0)
    return torch.randn(2, 8, 16), torch.randn(2, 16, 12)


def trigger():
    shared = torch.rand(1, 3, 4), torch.rand(2, 4, 5)
    for args in (example(), shared):
        assert relative_error(ok(*args), reference(*args)) < 1e-5
    assert raises(bad, shared)
