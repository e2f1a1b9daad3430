"""ggml-org/llama.cpp#20350: the Vulkan L2 norm clamps the sum of squares at eps, where the operation clamps the norm.
Rows whose norm is below the square root of eps come out too small.

Chosen: 512 threads per row, each with a strided partial sum; eps is 1e-6.
"""

import torch
import torch.nn.functional as F

from tests.reported.comparing import outputs_agree

THREADS = 512


def reference(x, eps=1e-6):
    return F.normalize(x, dim=-1, eps=eps)


def _kernel(x, eps, fixed):
    assert x.dtype == torch.float32
    lanes = F.pad(x, (0, -x.shape[-1] % THREADS)).unflatten(-1, (-1, THREADS))
    partial = lanes.square().sum(-2)
    while partial.shape[-1] > 1:  # the tree in shared memory
        low, high = partial.chunk(2, -1)
        partial = low + high
    scale = 1 / partial.sqrt().clamp(min=eps) if fixed else partial.clamp(min=eps).rsqrt()
    return x * scale


def bad(x, eps=1e-6):
    return _kernel(x, eps, fixed=False)


def ok(x, eps=1e-6):
    return _kernel(x, eps, fixed=True)


def example():
    torch.manual_seed(0)
    return (torch.randn(4, 8, 128),)


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-4, atol=1e-5)


def trigger():
    assert _right(ok, example())
    args = (torch.randn(4, 8, 128) * 1e-5,)
    assert _right(ok, args)
    assert not _right(bad, args)
