"""ggml-org/llama.cpp#10683: the CUDA softmax takes the ALiBi head as row // rows_per_head without wrapping it by the
number of heads, so every batch entry after the first gets the slopes of heads that do not exist.

Chosen: the CPU kernel's wrapped index is the right one, as the thread supposes; dimensions are in PyTorch's order.
"""

import torch

kwargs = {"scale": 0.1, "max_bias": 8.0}


def reference(x, mask, scale, max_bias):
    heads = x.shape[1]
    n = 1 << (heads.bit_length() - 1)
    powers = [(h + 1) / n if h < n else (h - n + 0.5) / n for h in range(heads)]
    slopes = x.new_tensor([2 ** (-max_bias * p) for p in powers])
    return (x * scale + slopes[:, None, None] * mask).softmax(-1)


def _softmax(x, mask, scale, max_bias, fixed):
    batch, heads, rows, cols = x.shape
    assert x.dtype == torch.float32 and mask.dtype in (torch.float16, torch.float32)
    assert mask.shape == (rows, cols) and x.numel() > 0 and max_bias >= 0
    row = torch.arange(batch * heads * rows)
    head = row // rows % heads if fixed else row // rows
    n = 1 << (heads.bit_length() - 1)
    first, second = 2 ** (-max_bias / n), 2 ** (-max_bias / 2 / n)
    slope = torch.where(head < n, first ** (head + 1.0), second ** (2.0 * (head - n) + 1))
    values = x.reshape(-1, cols) * scale + slope[:, None] * mask.float()[row % rows]
    e = (values - values.amax(-1, keepdim=True)).exp()
    return (e * (1 / e.sum(-1, keepdim=True))).reshape(x.shape)


def bad(x, mask, scale, max_bias):
    return _softmax(x, mask, scale, max_bias, False)


def ok(x, mask, scale, max_bias):
    return _softmax(x, mask, scale, max_bias, True)


def example():
    return torch.randn(1, 8, 16, 32), torch.randn(16, 32)


def trigger():
    def right(kernel, x, mask):
        want = reference(x.double(), mask.double(), **kwargs)
        return torch.allclose(kernel(x, mask, **kwargs).double(), want, rtol=1e-4, atol=1e-7)

    torch.manual_seed(0)
    assert right(ok, *example())
    args = torch.randn(32, 1, 4, 32), torch.randn(4, 32)
    assert right(ok, *args) and not right(bad, *args)
