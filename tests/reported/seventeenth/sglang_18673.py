"""sgl-project/sglang#18673: the fused multiply-add of the diffusion models added the wrong shift when the scale was
four-dimensional, with one row per video frame. The kernel found the shift's row with the scale's frame index, although
the shift has one row per token.

Chosen: follows public copies of the kernel from before and after the fix. The path for two- and three-dimensional
scales is a plain broadcast, scalar operands are left out, and the arithmetic is fp32. The example takes the
three-dimensional path with a constant of zero, as every model did.
"""

import torch

from tests.reported.comparing import is_near


def reference(x, scale, shift, constant=0.0):
    if scale.dim() == 4:
        scale = scale.squeeze(2).repeat_interleave(x.shape[1] // scale.shape[1], dim=1)
    scale, shift = (t[:, None] if t.dim() == 2 else t for t in (scale, shift))
    return (x.float() * (constant + scale.float()) + shift.float()).to(x.dtype)


def _mul_add(x, scale, shift, constant, fixed):
    assert x.dim() == 3 and x.is_contiguous()
    batch, length, width = x.shape
    if scale.dim() == 4:
        frames = scale.shape[1]
        assert frames > 0 and length % frames == 0
        row = torch.arange(batch * length)
        frame_row = row // length * frames + row % length // max(length // frames, 1)
        scales = scale.flatten(0, 2)[frame_row]
        shifts = shift.flatten(0, -2)[row if fixed else frame_row]
        return (x.flatten(0, 1).float() * (constant + scales.float()) + shifts.float()).view(x.shape).to(x.dtype)
    if scale.dim() not in (2, 3):
        raise ValueError("scale needs two, three or four dimensions")
    scales, shifts = ((t[:, None] if t.dim() == 2 else t).expand(batch, length, width) for t in (scale, shift))
    return (x.float() * (constant + scales.float()) + shifts.float()).to(x.dtype)


def bad(x, scale, shift, constant=0.0):
    return _mul_add(x, scale, shift, constant, False)


def ok(x, scale, shift, constant=0.0):
    assert x.dim() == 3
    if scale.dim() == 4:
        assert shift.shape == x.shape and scale.shape == (x.shape[0], scale.shape[1], 1, x.shape[2])
    else:
        for t in (scale, shift):
            shape = (t[:, None] if t.dim() == 2 else t).shape
            assert len(shape) == 3 and all(n in (1, full) for n, full in zip(shape, x.shape))
    return _mul_add(x, scale, shift, constant, True)


def example():
    torch.manual_seed(0)
    return tuple(torch.randn(shape, dtype=torch.bfloat16) for shape in ((2, 16, 64), (2, 1, 64), (2, 16, 64)))


def trigger():
    x, _, shift = args = example()
    assert is_near(ok(*args), reference(*args), 1e-2)
    per_frame = (x, torch.randn(2, 4, 1, 64, dtype=torch.bfloat16), shift)
    assert is_near(ok(*per_frame), reference(*per_frame), 1e-2)
    assert not is_near(bad(*per_frame), reference(*per_frame), 1e-2)
