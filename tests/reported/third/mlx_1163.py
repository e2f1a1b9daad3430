"""ml-explore/mlx#1163: matmul skips the copy of any operand that has one unit stride, but its matrix-vector path reads
the vector as consecutive values. A column sliced from a matrix passes the test and is read along a row.

Chosen: two-dimensional operands, and zeros for reads past the end of the storage.
"""

import torch
import torch.nn.functional as F

from tests.reported.comparing import outputs_agree

BLOCK_K = 32


def reference(a, b):
    return a @ b


def _prepare(t, is_vector, fixed):
    strict = fixed and is_vector
    row_major = t.stride(1) == 1 and (not strict or t.stride(0) == t.shape[1])
    column_major = t.stride(0) == 1 and (not strict or t.stride(1) == t.shape[0])
    return t if row_major or column_major else t.clone(memory_format=torch.contiguous_format)


def _consecutive(t):
    count = min(t.numel(), t.untyped_storage().nbytes() // t.element_size() - t.storage_offset())
    return F.pad(t.as_strided((count,), (1,)), (0, t.numel() - count)).view(t.shape)


def _kernel(a, b, fixed):
    (m, k), n = a.shape, b.shape[1]
    assert b.shape[0] == k
    a, b = _prepare(a, m == 1, fixed), _prepare(b, n == 1, fixed)
    if n == 1:
        b = _consecutive(b)
    elif m == 1:
        a = _consecutive(a)
    acc = torch.zeros(m, n)
    for start in range(0, k, BLOCK_K):
        acc += a[:, start : start + BLOCK_K].float() @ b[start : start + BLOCK_K].float()
    return acc.to(a.dtype)


def bad(a, b):
    return _kernel(a, b, fixed=False)


def ok(a, b):
    return _kernel(a, b, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.randn(32, 64), torch.randn(64, 16)


def trigger():
    assert outputs_agree(reference, ok, example(), 1e-4)
    matrix = torch.randn(4, 4)
    args = matrix[:3, :3], matrix[:3, 3:]
    assert not outputs_agree(reference, bad, args, 1e-4)
    assert outputs_agree(reference, ok, args, 1e-4)
