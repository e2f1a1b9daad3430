"""ggml-org/llama.cpp#2459: the Metal matmul of fp16 by fp32 uses one head index for both operands. With grouped-query
attention the cache has fewer heads than the queries, and the index into it should be divided by the size of the group,
as on the CPU.

Chosen: any whole group size; memory behind the first operand reads as zero.
"""

import torch
from torch.nn.functional import pad

from tests.reported.comparing import outputs_agree


def reference(a, b):
    return b @ a.to(b.dtype).repeat_interleave(len(b) // len(a), 0).mT


def _kernel(a, b, fixed):
    assert a.dtype == torch.float16 and b.dtype == torch.float32 and a.ndim == b.ndim == 3
    assert a.shape[2] == b.shape[2] and 0 < len(a) <= len(b) and len(b) % len(a) == 0
    heads, rows, depth = a.shape
    memory = pad(a.flatten(), (0, (len(b) - heads) * rows * depth))
    out = torch.zeros(len(b), b.shape[1], rows)
    for head in range(len(b)):
        base = (head // (len(b) // heads) if fixed else head) * rows * depth
        out[head] = b[head] @ memory[base : base + rows * depth].view(rows, depth).float().T
    return out


def bad(a, b):
    return _kernel(a, b, fixed=False)


def ok(a, b):
    return _kernel(a, b, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.randn(4, 32, 128).half(), torch.randn(4, 3, 128)


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-4)


def trigger():
    assert _right(ok, example())
    args = torch.randn(2, 32, 128).half(), torch.randn(16, 1, 128)
    assert _right(ok, args)
    assert not _right(bad, args)
