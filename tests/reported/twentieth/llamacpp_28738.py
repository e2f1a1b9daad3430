"""ggml-org/llama.cpp#28738: ggml_conv_1d reshaped its matrix product as if the batch were the outermost axis, but the
output channel is. With more than one batch entry the values came out interleaved between entries and channels.

Chosen: PyTorch's axis order; float32 columns; the example has one batch entry, as every caller in the tree has. Rests
on the report's text alone.
"""

import torch
import torch.nn.functional as F

from tests.reported.comparing import relative_error


def reference(x, weight, stride=1, padding=1, dilation=1):
    return F.conv1d(x, weight, None, stride, padding, dilation)


def _kernel(x, weight, stride, padding, dilation, fixed):
    assert x.dim() == weight.dim() == 3 and x.shape[1] == weight.shape[1]
    span = dilation * (weight.shape[2] - 1) + 1
    windows = F.pad(x.float(), (padding, padding)).unfold(2, span, stride)[..., ::dilation]
    batch, channels, length = x.shape[0], weight.shape[0], windows.shape[2]
    product = weight.float().flatten(1) @ windows.transpose(1, 2).flatten(2).flatten(0, 1).T
    if fixed:
        product = product.reshape(channels, batch, length).transpose(0, 1).contiguous()
    return product.reshape(batch, channels, length).to(x.dtype)


def bad(x, weight, stride=1, padding=1, dilation=1):
    return _kernel(x, weight, stride, padding, dilation, False)


def ok(x, weight, stride=1, padding=1, dilation=1):
    return _kernel(x, weight, stride, padding, dilation, True)


def example():
    torch.manual_seed(0)
    return torch.randn(1, 8, 32), torch.randn(16, 8, 3)


def trigger():
    assert relative_error(ok(*example()), reference(*example())) < 1e-5
    args = torch.randn(3, 8, 32), example()[1]
    assert relative_error(ok(*args), reference(*args)) < 1e-5
    assert relative_error(bad(*args), reference(*args)) > 0.5
