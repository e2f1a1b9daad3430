"""ml-explore/mlx#2070: the CPU convolution is told only the padding before each axis and assumes the same after it,
while the output's shape counts both. With more padding after than before, the windows run off the padded buffer's
rows.

Chosen: two dimensions, channels last, no dilation or groups; memory past the padded buffer reads as zero.
"""

import torch
from torch.nn.functional import conv2d, pad

from tests.reported.comparing import outputs_agree


def reference(x, weight, stride=1, before=(0, 0), after=(0, 0)):
    padded = pad(x.permute(0, 3, 1, 2), (before[1], after[1], before[0], after[0]))
    return conv2d(padded, weight.permute(0, 3, 1, 2), stride=stride).permute(0, 2, 3, 1)


def _kernel(x, weight, stride, before, after, fixed):
    assert x.ndim == weight.ndim == 4 and x.shape[3] == weight.shape[3] and x.numel() > 0 and weight.numel() > 0
    assert stride > 0 and min(*before, *after) >= 0
    size = [(x.shape[1 + i] + before[i] + after[i] - weight.shape[1 + i]) // stride + 1 for i in range(2)]
    assert min(size) > 0, "the filter is larger than the padded input"
    behind = after if fixed else before
    padded = pad(x.float(), (0, 0, before[1], behind[1], before[0], behind[0]))
    _, height, width, channels = padded.shape
    row = width * channels
    memory = pad(padded.flatten(), (0, after[0] * row + after[1] * channels))
    steps = height * row, stride * row, stride * channels, row, channels, 1
    windows = memory.as_strided((len(x), *size, *weight.shape[1:]), steps)
    return (windows.flatten(3) @ weight.float().flatten(1).T).to(x.dtype)


def bad(x, weight, stride=1, before=(0, 0), after=(0, 0)):
    return _kernel(x, weight, stride, before, after, fixed=False)


def ok(x, weight, stride=1, before=(0, 0), after=(0, 0)):
    return _kernel(x, weight, stride, before, after, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.randn(2, 16, 16, 8), torch.randn(16, 3, 3, 8) * 0.1, 1, (1, 1), (1, 1)


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-4)


def trigger():
    assert _right(ok, example())
    args = torch.randn(2, 10, 10, 3), torch.randn(2, 3, 3, 3), 2, (0, 0), (1, 1)
    assert _right(ok, args)
    assert not _right(bad, args)
