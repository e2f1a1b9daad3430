"""ggml-org/llama.cpp#3194: each of the 32 threads of the Metal softmax seeds its maximum with the element at its own
index, in bounds or not. A row shorter than that takes its maximum partly from the memory behind it, and a much larger
value there makes every exponential underflow.

Chosen: the scalar kernel only; memory past the end of the tensor reads as zero; fp32.
"""

import torch

from tests.reported.comparing import outputs_agree

THREADS = 32


def reference(x):
    return x.softmax(-1)


def _kernel(x, fixed):
    assert x.ndim > 0 and x.numel() > 0 and x.dtype == torch.float32 and x.is_contiguous()
    rows = x.view(-1, x.shape[-1])
    top = rows.amax(1, keepdim=True)
    if not fixed:
        seeds = torch.cat([x.flatten(), torch.zeros(THREADS)]).unfold(0, THREADS, x.shape[-1])[: len(rows)]
        top = torch.maximum(top, seeds.amax(1, keepdim=True))
    powers = (rows - top).exp()
    return (powers / powers.sum(1, keepdim=True)).view(x.shape)


def bad(x):
    return _kernel(x, fixed=False)


def ok(x):
    return _kernel(x, fixed=True)


def example():
    torch.manual_seed(0)
    return (torch.randn(4, 8, 64),)


def trigger():
    assert outputs_agree(reference, ok, example(), 1e-5)
    x = torch.randn(4, 5, 5)
    x[1] += 150
    args = (x,)
    assert outputs_agree(reference, ok, args, 1e-5)
    assert not outputs_agree(reference, bad, args, 1e-5)
