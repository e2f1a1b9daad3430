"""ggml-org/llama.cpp#12399: the broadcasting binary ops of the SYCL backend walk their first operand with the strides
of the result. A first operand that is not contiguous, such as the view of one expert's output, is read as if it were.

Chosen: addition in fp32; the second operand broadcasts as in PyTorch; zeros follow the end of an allocation.
"""

import torch
import torch.nn.functional as F

from tests.reported.comparing import outputs_agree


def reference(a, b):
    return a + b


def _kernel(a, b, fixed):
    assert 1 <= b.ndim <= a.ndim <= 4 and torch.broadcast_shapes(a.shape, b.shape) == a.shape
    assert a.dtype == b.dtype == torch.float32 and a.stride(-1) == b.stride(-1) == 1
    out = torch.empty(a.shape)
    memory = F.pad(a.as_strided((a.untyped_storage().nbytes() // 4,), (1,), 0), (0, a.numel()))
    return out.copy_(memory.as_strided(a.shape, a.stride() if fixed else out.stride(), a.storage_offset()) + b)


def bad(a, b):
    return _kernel(a, b, fixed=False)


def ok(a, b):
    return _kernel(a, b, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.randn(2, 8, 64), torch.randn(2, 8, 64)


def trigger():
    assert outputs_agree(reference, ok, example(), 1e-6)
    experts = torch.randn(8, 6, 64)
    args = experts[:, 0], experts[:, 1]
    assert outputs_agree(reference, ok, args, 1e-6)
    assert not outputs_agree(reference, bad, args, 1e-6)
