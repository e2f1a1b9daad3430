"""ggml-org/llama.cpp#17042: the Hexagon kernels of the binary ops picked the wrong row of the second operand when it
was repeated along a middle axis. The fix splits the row number into three indices and wraps each by its own axis.

Chosen: addition, four threads. The fixed kernel follows the source. The old index is taken to be the row number modulo
the second operand's number of rows, which fails and passes on the cases that the report's log does.
"""

import torch

from tests.reported.comparing import relative_error

THREADS = 4


def reference(a, b):
    """Both have four axes, and each size of b divides that of a."""
    return a + b.repeat([m // n for m, n in zip(a.shape, b.shape, strict=True)])


def _kernel(a, b, fixed):
    assert a.ndim == b.ndim == 4 and a.dtype == b.dtype == torch.float32
    assert all(n > 0 and m % n == 0 for m, n in zip(a.shape, b.shape, strict=True))
    rows, other = a.flatten(0, 2), b.flatten(0, 2)
    out = torch.empty_like(rows, memory_format=torch.contiguous_format)
    for row in torch.arange(len(rows)).chunk(THREADS):
        if fixed:
            i3, i2, i1 = row // (a.shape[1] * a.shape[2]), row // a.shape[2] % a.shape[1], row % a.shape[2]
            partner = (i3 % b.shape[0] * b.shape[1] + i2 % b.shape[1]) * b.shape[2] + i1 % b.shape[2]
        else:
            partner = row % len(other)
        out[row] = rows[row] + other[partner].repeat(1, a.shape[3] // b.shape[3])
    return out.view(a.shape)


def bad(a, b):
    return _kernel(a, b, False)


def ok(a, b):
    return _kernel(a, b, True)


def example():
    torch.manual_seed(0)
    return torch.randn(3, 4, 5, 10), torch.randn(3, 4, 5, 10)


def trigger():
    b = example()[1]
    repeated = torch.randn(3, 4, 10, 10), b
    for args in (example(), repeated):
        assert relative_error(ok(*args), reference(*args)) < 1e-6
    assert relative_error(bad(*repeated), reference(*repeated)) > 0.05
