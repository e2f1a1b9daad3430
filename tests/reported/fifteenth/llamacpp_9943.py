"""ggml-org/llama.cpp#9943: the Metal IM2COL puts the whole batch into one threadgroup, and Metal allows at most 1024
threads in one. A depthwise convolution that arrives as a batch of 2048 cannot be launched.

Chosen: a thread for each image and kernel tap, an oversized launch that raises, fp32 output, and one stride, padding
and dilation for both axes. `ok` cuts the batch into launches that fit.
"""

import torch
import torch.nn.functional as F

from tests.reported.comparing import outputs_agree

MAX_THREADS = 1024


def _extent(size, taps, stride, padding, dilation):
    return (size + 2 * padding - dilation * (taps - 1) - 1) // stride + 1


def reference(x, kh, kw, stride, padding, dilation):
    columns = F.unfold(x, (kh, kw), dilation=dilation, padding=padding, stride=stride)
    return columns.transpose(1, 2).unflatten(1, (_extent(x.shape[2], kh, stride, padding, dilation), -1))


def _kernel(x, kh, kw, stride, padding, dilation, fixed):
    assert x.ndim == 4 and x.numel() > 0 and x.dtype == torch.float32 and x.is_contiguous()
    assert min(kh, kw, stride, dilation) >= 1 and padding >= 0
    oh, ow = (_extent(size, taps, stride, padding, dilation) for size, taps in ((x.shape[2], kh), (x.shape[3], kw)))
    assert oh > 0 and ow > 0
    if not fixed and len(x) * kh * kw > MAX_THREADS:
        raise RuntimeError(f"a threadgroup of {len(x) * kh * kw} threads is too large")
    ys = (stride * torch.arange(oh)[:, None] + dilation * torch.arange(kh))[:, None, :, None]
    xs = (stride * torch.arange(ow)[:, None] + dilation * torch.arange(kw))[None, :, None, :]
    launches = [F.pad(images, (padding,) * 4)[:, :, ys, xs] for images in x.split(MAX_THREADS)]
    return torch.cat(launches).permute(0, 2, 3, 1, 4, 5).flatten(3)


def bad(x, kh, kw, stride, padding, dilation):
    return _kernel(x, kh, kw, stride, padding, dilation, fixed=False)


def ok(x, kh, kw, stride, padding, dilation):
    return _kernel(x, kh, kw, stride, padding, dilation, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.randn(1, 3, 10, 10), 3, 3, 1, 1, 1


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 0)


def trigger():
    assert _right(ok, example())
    args = torch.randn(2048, 1, 12, 12), 3, 3, 1, 1, 1
    assert _right(ok, args)
    try:
        bad(*args)
    except RuntimeError:
        return
    raise AssertionError("bad did not raise")
