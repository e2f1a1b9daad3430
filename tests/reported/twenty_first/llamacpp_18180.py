"""ggml-org/llama.cpp#18180: the Vulkan im2col asked for more workgroups than the device allows on an axis, and the
dispatch aborted.

Chosen: the grid is that of an earlier version of the shader (output rows on y, batch times channels on z), with a
limit of 65535 on both; the fixed twin caps the grid and loops; the abort is a RuntimeError; one stride, padding and
dilation for both axes; the output keeps the input's type. I saw neither the dispatch code nor the fix.
"""

import torch
import torch.nn.functional as F

from tests.reported.comparing import raises_a

LIMIT = 65535


def reference(x, kh, kw, stride=1, padding=0, dilation=1):
    rows = (x.shape[2] + 2 * padding - dilation * (kh - 1) - 1) // stride + 1
    return F.unfold(x, (kh, kw), dilation, padding, stride).mT.unflatten(1, (rows, -1))


def _kernel(x, kh, kw, stride, padding, dilation, fixed):
    batch, channels, height, width = x.shape
    oh, ow = ((n + 2 * padding - dilation * (k - 1) - 1) // stride + 1 for n, k in ((height, kh), (width, kw)))
    assert oh > 0 and ow > 0 and padding >= 0 and dilation > 0
    planes = x.flatten(0, 1)
    grid_y, grid_z = (min(oh, LIMIT), min(len(planes), LIMIT)) if fixed else (oh, len(planes))
    if max(grid_y, grid_z) > LIMIT:
        raise RuntimeError("too many workgroups on one axis")
    out = x.new_empty(len(planes), oh, ow, kh, kw)
    ix = (torch.arange(ow)[:, None] * stride + torch.arange(kw) * dilation - padding)[None, :, None, :]
    for z in range(0, len(planes), grid_z):
        for y in range(0, oh, grid_y):
            iy = torch.arange(y, min(y + grid_y, oh))[:, None] * stride + torch.arange(kh) * dilation - padding
            iy = iy[:, None, :, None]
            inside = (iy >= 0) & (iy < height) & (ix >= 0) & (ix < width)
            loaded = planes[z : z + grid_z, iy.clamp(0, height - 1), ix.clamp(0, width - 1)]
            out[z : z + grid_z, y : y + grid_y] = loaded.where(inside, 0)
    return out.unflatten(0, (batch, channels)).permute(0, 2, 3, 1, 4, 5).flatten(3)


def bad(x, kh, kw, stride=1, padding=0, dilation=1):
    return _kernel(x, kh, kw, stride, padding, dilation, False)


def ok(x, kh, kw, stride=1, padding=0, dilation=1):
    return _kernel(x, kh, kw, stride, padding, dilation, True)


def example():
    torch.manual_seed(0)
    return torch.randn(2, 3, 10, 10), 3, 3, 1, 1, 1


def trigger():
    many = (torch.randn(130, 512, 3, 3), 2, 2)
    for args in (example(), many):
        assert torch.equal(ok(*args), reference(*args))
    assert raises_a(RuntimeError, bad, *many)
