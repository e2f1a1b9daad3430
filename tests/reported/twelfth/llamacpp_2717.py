"""ggml-org/llama.cpp#2717: while Falcon was being added, its Metal inference failed because the tanh in the GELU kernel
sometimes returns NaN.

Chosen: the thread blames tanh without saying how it fails. Here it is the fast form, a quotient of exponentials that is
inf / inf for inputs above about 10, and the fix is the precise function; fp32 only.
"""

import torch
from torch.nn.functional import gelu

from tests.reported.comparing import outputs_agree


def reference(x):
    return gelu(x, approximate="tanh")


def _kernel(x, fixed):
    assert x.dtype == torch.float32 and x.is_contiguous()
    inner = 0.7978845608028654 * x * (1 + 0.044715 * x * x)
    if fixed:
        return 0.5 * x * (1 + inner.tanh())
    grown = (2 * inner).exp()
    return 0.5 * x * (1 + (grown - 1) / (grown + 1))


def bad(x):
    return _kernel(x, fixed=False)


def ok(x):
    return _kernel(x, fixed=True)


def example():
    torch.manual_seed(0)
    return (torch.randn(8, 128),)


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-5)


def trigger():
    assert _right(ok, example())
    args = (torch.linspace(-20, 20, 256),)
    assert _right(ok, args)
    assert not _right(bad, args)
