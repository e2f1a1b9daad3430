"""ggml-org/llama.cpp#10561: the Arm I8MM matmul works on two rows at a time, and checked only that the totals are even.
A thread's share can still be odd, so that its pairs straddle two matrices of a batch or pass the output's end. The fix
takes one row at a time when the share is odd.

Chosen: Q8_0 operands, four threads, chunks of 16 rows or one chunk a thread when there are few. A straddling pair uses
its first row's weights for both. A row written beyond a share is overwritten by its owner, or lost if it is beyond the
output. Rests on the report's text alone.
"""

import torch

from tests.reported.comparing import relative_error

THREADS, BLOCK = 4, 32


def _dequantise(values, scales):
    return values.float() * scales.float().repeat_interleave(BLOCK, -1)


def reference(w, w_scale, x, x_scale):
    """w is [batch, m, k] and x [batch, n, k], in int8 with a scale for every 32 values. Returns [batch, n, m]."""
    return _dequantise(x, x_scale) @ _dequantise(w, w_scale).mT


def _kernel(w, w_scale, x, x_scale, fixed):
    (batch, m, k), n = w.shape, x.shape[1]
    assert x.shape == (batch, n, k) and k % BLOCK == 0 and w.dtype == x.dtype == torch.int8
    assert w_scale.shape == (batch, m, k // BLOCK) and x_scale.shape == (batch, n, k // BLOCK)
    w, x, total = _dequantise(w, w_scale), _dequantise(x, x_scale).flatten(0, 1), batch * n
    size = 64 if 1 in (m, total) else 16
    chunks = -(-total // size)
    if -(-m // size) * chunks < 4 * THREADS:
        chunks = 1 if m > total else THREADS
    out = torch.zeros(total, m)
    for rows in torch.arange(total).split(max(1, -(-total // max(chunks, 1)))):
        paired = m % 2 == 0 and n % 2 == 0 and not (fixed and len(rows) % 2)
        matrix = (rows - torch.arange(len(rows)) % 2 * paired) // n
        for each in matrix.unique().tolist():
            mine = rows[matrix == each]
            out[mine] = x[mine] @ w[each].T
    return out.view(batch, n, m)


def bad(w, w_scale, x, x_scale):
    return _kernel(w, w_scale, x, x_scale, False)


def ok(w, w_scale, x, x_scale):
    return _kernel(w, w_scale, x, x_scale, True)


def _inputs(batch, m, n, k):
    torch.manual_seed(0)
    w, x = (torch.randint(-127, 128, (batch, rows, k), dtype=torch.int8) for rows in (m, n))
    w_scale, x_scale = ((torch.rand(batch, rows, k // BLOCK) * 0.01 + 0.005).half() for rows in (m, n))
    return w, w_scale, x, x_scale


def example():
    return _inputs(1, 16, 16, 256)


def trigger():
    odd_share = _inputs(10, 16, 2, 256)
    for args in (example(), odd_share):
        assert relative_error(ok(*args), reference(*args)) < 1e-5
    assert relative_error(bad(*odd_share), reference(*odd_share)) > 0.05
