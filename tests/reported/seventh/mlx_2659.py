"""ml-explore/mlx#2659: sigmoid computes the value for |x| and gets the negative side as one minus it. The subtraction
cancels, so the lower tail loses all precision and is exactly zero from about -8 in half precision.

Chosen: `bad` works in the type of the input, as the shader does; `ok` swaps the sides as the fix does, and works in
fp32 so that the exponential cannot overflow a half.
"""

import torch

from tests.reported.comparing import outputs_agree


def reference(x):
    return torch.sigmoid(x)


def _kernel(x, fixed):
    assert x.is_floating_point()
    flat = x.flatten()  # a thread per element
    if fixed:
        small = 1 / (1 + flat.float().abs().exp())
        out = torch.where(flat < 0, small, 1 - small)
    else:
        large = 1 / (1 + (-flat.abs()).exp())
        out = torch.where(flat < 0, 1 - large, large)
    return out.to(x.dtype).view(x.shape)


def bad(x):
    return _kernel(x, fixed=False)


def ok(x):
    return _kernel(x, fixed=True)


def example():
    torch.manual_seed(0)
    return (torch.randn(16, 128),)


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-3, atol=0)


def trigger():
    assert _right(ok, example())
    args = (torch.tensor([-8.0, 8.0], dtype=torch.float16),)
    assert bad(*args)[0] == 0
    assert _right(ok, args)
    assert not _right(bad, args)
