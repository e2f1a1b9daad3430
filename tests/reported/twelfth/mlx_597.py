"""ml-explore/mlx#597: the variance is scaled by n / (n - ddof) with no floor under the divisor. When ddof exceeds the
number of elements the result is a finite negative number, where NumPy gives infinity.

Chosen: the last axis, with fp32 arithmetic; the fix clamps the divisor at zero, as #631 does.
"""

import torch

from tests.reported.comparing import outputs_agree


def reference(x, ddof=0):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return ((wide - wide.mean(-1, keepdim=True)).square().sum(-1) / max(x.shape[-1] - ddof, 0)).to(x.dtype)


def _kernel(x, ddof, fixed):
    assert x.ndim >= 1 and x.numel() > 0 and x.dtype in (torch.float16, torch.bfloat16, torch.float32) and ddof >= 0
    values, count = x.float(), torch.tensor(float(x.shape[-1]))
    variance = (values - values.mean(-1, keepdim=True)).square().mean(-1)
    if ddof != 0:
        variance = variance * (count / ((count - ddof).clamp(min=0) if fixed else count - ddof))
    return variance.to(x.dtype)


def bad(x, ddof=0):
    return _kernel(x, ddof, fixed=False)


def ok(x, ddof=0):
    return _kernel(x, ddof, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.randn(8, 64), 1


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-5)


def trigger():
    assert _right(ok, example())
    args = torch.arange(1.0, 6.0), 6
    assert _right(ok, args)
    assert not _right(bad, args)
