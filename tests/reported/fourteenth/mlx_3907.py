"""ml-explore/mlx#3907: the CPU scan reads its running sum back from the output, so the sum is rounded to the output's
type at every step. A cumsum of ones stops at 2048 in fp16 and at 256 in bf16.

Chosen: the inclusive forward cumsum of floats. The twin keeps the sum in fp32, as the change proposes.
"""

import torch

from tests.reported.comparing import outputs_agree


def reference(x, axis):
    return x.to(torch.promote_types(x.dtype, torch.float32)).cumsum(axis).to(x.dtype)


def _kernel(x, axis, fixed):
    assert x.dtype in (torch.float16, torch.bfloat16, torch.float32) and -x.ndim <= axis < x.ndim
    if fixed or x.dtype == torch.float32 or x.numel() == 0:
        return x.float().cumsum(axis).to(x.dtype)
    first, *rest = x.unbind(axis)
    out = [first]
    for step in rest:
        out.append(out[-1] + step)
    return torch.stack(out, axis)


def bad(x, axis):
    return _kernel(x, axis, fixed=False)


def ok(x, axis):
    return _kernel(x, axis, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.randn(8, 32, 32), 1


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-2, atol=1e-5)


def trigger():
    assert _right(ok, example())
    for dtype in (torch.float16, torch.bfloat16):
        args = torch.ones(5000, dtype=dtype), 0
        assert _right(ok, args)
        assert not _right(bad, args)
