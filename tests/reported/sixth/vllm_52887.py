"""vllm-project/vllm#52887: the causal conv1d kernels accumulate in fp32 but multiply in bf16, so every product is
rounded before it is added, and a small residue of cancelling taps is lost.

Chosen: the single-token update kernel, without cache indices; the trigger's values come from the duplicate fix,
#57007.
"""

import torch
import torch.nn.functional as F

in_place = ["state"]


def reference(x, state, weight, bias, silu=True):
    window = torch.cat([state, x[..., None]], -1)
    state.copy_(window[..., 1:])
    y = F.conv1d(window, weight[:, None], bias, groups=len(weight))[..., 0]
    return F.silu(y) if silu else y


def _kernel(x, state, weight, bias, silu, fixed):
    dim, width = weight.shape
    assert 2 <= width <= 4 and x.shape[1:] == bias.shape == (dim,) and state.shape == (*x.shape, width - 1)
    assert x.dtype == state.dtype == weight.dtype
    acc = torch.promote_types(x.dtype, torch.float32)
    window = torch.cat([state, x[..., None]], -1)
    y = bias.to(acc)
    for value, tap in zip(window.unbind(-1), weight.unbind(-1)):
        y = y + (value.to(acc) * tap.to(acc) if fixed else value * tap)
    state.copy_(window[..., 1:])
    return (y * y.sigmoid() if silu else y).to(x.dtype)


def bad(x, state, weight, bias, silu=True):
    return _kernel(x, state, weight, bias, silu, False)


def ok(x, state, weight, bias, silu=True):
    return _kernel(x, state, weight, bias, silu, True)


def example():
    return tuple(torch.randn(shape, dtype=torch.bfloat16) for shape in ((4, 256), (4, 256, 3), (256, 4), (256,)))


def _matches(fn, args, silu):
    mine, exact = [a.clone() for a in args], [a.double() for a in args]
    close = torch.allclose(fn(*mine, silu).double(), reference(*exact, silu), atol=1e-6, rtol=2**-7)
    return close and torch.equal(mine[1].double(), exact[1])


def trigger():
    torch.manual_seed(0)
    assert _matches(ok, example(), True)
    values = [[-1.015625]], [[[1.0078125]]], [[1.0078125, 1.0]], [0.0]
    args = [torch.tensor(v, dtype=torch.bfloat16) for v in values]
    assert _matches(ok, args, False) and not _matches(bad, args, False)
