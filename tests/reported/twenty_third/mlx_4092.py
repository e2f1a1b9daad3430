"""ml-explore/mlx#4092: isinf compared its input with plus and minus infinity in the input's own type. A complex number
equals those only if its imaginary part is zero, so other infinite numbers were missed. The fix tests the two parts.

Chosen: the example is real, with one value of each special kind.
"""

import torch


def reference(x):
    return torch.isinf(x)


def _kernel(x, fixed):
    if not (x.is_floating_point() or x.is_complex()):
        return torch.zeros_like(x, dtype=torch.bool)
    if fixed and x.is_complex():
        return _kernel(x.real, fixed) | _kernel(x.imag, fixed)
    return (x == torch.tensor(torch.inf, dtype=x.dtype)) | (x == torch.tensor(-torch.inf, dtype=x.dtype))


def bad(x):
    return _kernel(x, False)


def ok(x):
    return _kernel(x, True)


def example():
    torch.manual_seed(0)
    x = torch.randn(4, 16)
    x[0, :3] = torch.tensor([torch.inf, -torch.inf, torch.nan])
    return (x,)


def trigger():
    mixed = torch.tensor([complex(0, torch.inf), complex(torch.inf, 0), complex(3, 4)])
    for x in (*example(), mixed):
        assert torch.equal(ok(x), reference(x))
    assert not torch.equal(bad(mixed), reference(mixed))
