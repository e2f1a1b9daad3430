"""ggml-org/llama.cpp#26132: the CPU transposed 2-D convolution computed only the first image of a batch and left the
others zero. Neither the step that permutes the input into the work buffer nor the main loop ran over the batch.

Chosen: float32, PyTorch's order of axes and no padding; the example has one image, since the report adds the first test
with several. Rests on the report's text alone.
"""

import torch

from tests.reported.comparing import relative_error

kwargs = {"stride": 2}


def reference(x, kernel, stride):
    return torch.nn.functional.conv_transpose2d(x, kernel, stride=stride)


def _conv(x, kernel, stride, fixed):
    assert x.dim() == kernel.dim() == 4 and x.shape[1] == kernel.shape[0] and x.dtype == kernel.dtype
    assert stride >= 1 and min(*x.shape[1:], *kernel.shape) >= 1
    batch, _, height, width = x.shape
    _, channels, kh, kw = kernel.shape
    span_h, span_w = (height - 1) * stride + 1, (width - 1) * stride + 1
    wide = torch.promote_types(x.dtype, torch.float32)
    out = torch.zeros(batch, channels, span_h + kh - 1, span_w + kw - 1, dtype=wide)
    taps = kernel.permute(2, 3, 0, 1).to(out.dtype)
    work = x[: batch if fixed else 1].permute(0, 2, 3, 1).to(out.dtype)
    for n, image in enumerate(work):
        for i in range(kh):
            for j in range(kw):
                out[n, :, i : i + span_h : stride, j : j + span_w : stride] += (image @ taps[i, j]).permute(2, 0, 1)
    return out.to(x.dtype)


def bad(x, kernel, stride):
    return _conv(x, kernel, stride, False)


def ok(x, kernel, stride):
    return _conv(x, kernel, stride, True)


def _inputs(batch):
    torch.manual_seed(0)
    return torch.rand(batch, 8, 10, 10) * 2 - 1, torch.rand(8, 4, 3, 3) * 2 - 1


def example():
    return _inputs(1)


def trigger():
    for args in (example(), _inputs(2)):
        assert relative_error(ok(*args, 2), reference(*args, 2)) < 1e-5
    assert not bad(*_inputs(2), 2)[1].any() and reference(*_inputs(2), 2)[1].any()
