"""ml-explore/mlx#4090: any and all reduce every dtype as the integer of the same width, so the sign bit of -0.0 makes
it count as true.

Chosen: the fault is as the fix shows it; any, over one axis; real dtypes only.
"""

import torch

from tests.reported.comparing import outputs_agree

_SAME_WIDTH = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def reference(x, axis=-1):
    return x.any(axis).bool()


def _kernel(x, axis, fixed):
    assert -x.dim() <= axis < x.dim() and not x.is_complex()
    if not (fixed and x.is_floating_point()):
        x = x.view(_SAME_WIDTH[x.element_size()])
    rows = x.movedim(axis, 0)
    out = torch.zeros(rows.shape[1:], dtype=torch.bool)
    for row in rows:
        out |= row != 0
    return out


def bad(x, axis=-1):
    return _kernel(x, axis, fixed=False)


def ok(x, axis=-1):
    return _kernel(x, axis, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.rand(8, 4) > 0.7, 1


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 0)


def trigger():
    assert _right(ok, example())
    args = (torch.tensor([[0.0, -0.0], [0.0, 2.0]]), 1)
    assert _right(ok, args)
    assert not _right(bad, args)
