"""ggml-org/llama.cpp#25568: the CPU sum gave a wrong total for a permuted tensor. It found each row through the outer
strides and then added consecutive elements, whatever the innermost stride was; the assertion about that stride is
compiled out of release builds.

Chosen: rests on the text of the report and of its fix (#25569). This is the release build, with the real kernel's
double-precision accumulator. The report's second fault, in the CUDA backend's list of supported layouts, is left out.
"""

import torch

from tests.reported.comparing import is_near


def reference(x):
    return x.double().sum().to(x.dtype)


def _sum(x, fixed):
    assert 1 <= x.dim() <= 4 and x.dtype in (torch.float32, torch.float16, torch.bfloat16)
    step = x.stride(-1) if fixed else 1
    rows = x.as_strided(x.shape, (*x.stride()[:-1], step))
    return rows.double().sum(-1).sum().to(x.dtype)


def bad(x):
    return _sum(x, False)


def ok(x):
    return _sum(x, True)


def example():
    torch.manual_seed(0)
    return (torch.rand(3, 4, 5, 10) * 2 - 1,)


def trigger():
    args = example()
    assert is_near(ok(*args), reference(*args), 1e-6)
    permuted = torch.randn(1, 1, 256, 33).transpose(2, 3)
    assert is_near(ok(permuted), reference(permuted), 1e-6)
    assert not is_near(bad(permuted), reference(permuted), 1e-2)
