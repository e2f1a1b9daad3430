"""ggml-org/llama.cpp#16558: the CPU layer norm centres a row and sums its squares in one pass. The scalar loop for the
elements left after the last full vector stores the square in place of the centred value.

Chosen: vectors of 8 floats, as with AVX2; sums are kept in double precision, as upstream.
"""

import torch
import torch.nn.functional as F

from tests.reported.comparing import outputs_agree

LANES = 8


def reference(x, eps=1e-5):
    return F.layer_norm(x, x.shape[-1:], eps=eps)


def _kernel(x, eps, fixed):
    assert x.dtype == torch.float32
    n = x.shape[-1]
    body = n - n % LANES
    mean = (x.double().sum(-1, keepdim=True) / n).float()
    vectors = x[..., :body] - mean
    total = vectors.square().unflatten(-1, (body // LANES, LANES)).sum(-1).double().sum(-1, keepdim=True)
    rest = x[..., body:] - mean
    squares = rest * rest
    total += squares.double().sum(-1, keepdim=True)
    stored = torch.cat([vectors, rest if fixed else squares], -1)
    return stored * ((total / n).float() + eps).rsqrt()


def bad(x, eps=1e-5):
    return _kernel(x, eps, fixed=False)


def ok(x, eps=1e-5):
    return _kernel(x, eps, fixed=True)


def example():
    torch.manual_seed(0)
    return (torch.randn(3, 4, 5, 64),)


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-4, atol=1e-5)


def trigger():
    assert _right(ok, example())
    args = (torch.randn(4, 67),)
    assert _right(ok, args)
    assert not _right(bad, args)
