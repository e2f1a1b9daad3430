"""unslothai/unsloth#7020: the fused LoRA matmul runs with autocast off, so nothing lowers an fp32 activation, such as a
norm's output, to the half dtype of the base weight. A plain linear layer would carry on; this product raises.

Chosen: the forward, on an unquantised weight; the result has the weight's dtype, as under autocast.
"""

import torch

from tests.reported.comparing import outputs_agree


def reference(x, weight, a, b, scale=2.0):
    x, a, b = (t.to(weight.dtype) for t in (x, a, b))
    return x @ weight.T + scale * (x @ a.T) @ b.T


def _kernel(x, weight, a, b, scale, fixed):
    assert x.ndim in (2, 3) and weight.ndim == a.ndim == 2 and x.shape[-1] == weight.shape[1] == a.shape[1] > 0
    assert b.shape == (len(weight), len(a)) and x.dtype in (weight.dtype, torch.float32)
    assert all(t.dtype in (torch.float16, torch.bfloat16, torch.float32) for t in (weight, a, b))
    rows = x.reshape(-1, x.shape[-1])
    if fixed:
        rows = rows.to(weight.dtype)
    out = torch.matmul(rows, weight.T)
    out = torch.addmm(out, torch.matmul(rows, a.T.to(rows.dtype)), b.T.to(rows.dtype), alpha=scale)
    return out.view(*x.shape[:-1], len(weight))


def bad(x, weight, a, b, scale=2.0):
    return _kernel(x, weight, a, b, scale, fixed=False)


def ok(x, weight, a, b, scale=2.0):
    return _kernel(x, weight, a, b, scale, fixed=True)


def example():
    torch.manual_seed(0)
    x, weight = torch.randn(2, 16, 64).half(), (torch.randn(96, 64) / 8).half()
    return x, weight, torch.randn(8, 64) / 8, torch.randn(96, 8) / 8


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 5e-3)


def trigger():
    assert _right(ok, example())
    args = torch.randn(2, 16, 64), *example()[1:]
    assert _right(ok, args)
    try:
        bad(*args)
    except RuntimeError:
        return
    raise AssertionError("the faulty kernel ran to its end")
