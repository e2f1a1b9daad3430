"""ml-explore/mlx#592: log1p corrects the rounding of 1 + x by the factor log(1 + x) / ((1 + x) - 1). For an infinite
input that is inf / inf, so the result is NaN and not inf.

Chosen: every type goes through the fp32 routine; the example is uniform on [0, 1), inside the domain.
"""

import torch

from tests.reported.comparing import outputs_agree


def reference(x):
    return torch.log1p(x)


def _kernel(x, fixed):
    assert x.is_floating_point()
    value = x.flatten().float()  # a thread per element
    shifted = 1 + value
    out = value * (shifted.log() / (shifted - 1))
    out = torch.where(shifted == 1, value, out)
    if fixed:
        out = torch.where(shifted == torch.inf, torch.inf, out)
    return out.to(x.dtype).view(x.shape)


def bad(x):
    return _kernel(x, fixed=False)


def ok(x):
    return _kernel(x, fixed=True)


def example():
    torch.manual_seed(0)
    return (torch.rand(16, 128),)


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-6, atol=0)


def trigger():
    assert _right(ok, example())
    args = (torch.tensor([1.0, torch.inf]),)
    assert bad(*args)[1].isnan()
    assert _right(ok, args)
    assert not _right(bad, args)
