"""vllm-project/vllm#3324: the SiLU-and-multiply kernel finds a token's row from the width alone, so it gave wrong
values, without complaint, for an input split off a wider fused projection. The proposed fix makes the input contiguous.

Chosen: SiLU, of the two activations named; fp16, computed in fp32. Rests on the report's text alone.
"""

import torch

from tests.reported.comparing import relative_error


def reference(x):
    gate, up = x.float().chunk(2, -1)
    return (torch.nn.functional.silu(gate) * up).to(x.dtype)


def _kernel(x, fixed):
    assert x.shape[-1] > 0 and x.shape[-1] % 2 == 0
    d = x.shape[-1] // 2
    rows = (x.contiguous() if fixed else x).as_strided((x.numel() // (2 * d), 2 * d), (2 * d, 1)).float()
    gate, up = rows[:, :d], rows[:, d:]
    return (gate / (1 + (-gate).exp()) * up).to(x.dtype).view(*x.shape[:-1], d)


def bad(x):
    return _kernel(x, False)


def ok(x):
    return _kernel(x, True)


def example():
    torch.manual_seed(0)
    return (torch.randn(7, 1024).half(),)


def trigger():
    (x,) = example()
    split = x.split([768, 256], -1)[0]
    for arg in (x, split):
        assert relative_error(ok(arg), reference(arg)) < 2e-3
    assert relative_error(bad(split), reference(split)) > 0.1
