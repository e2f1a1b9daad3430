"""pytorch/pytorch#36485: the vectorised non-persistent softmax kernel leaves the tail of an unaligned row unwritten.

Inferred from the printed output: a row that starts k elements past a 16-byte boundary loses its last k. The
dispatch rule (innermost dimension, over 1024 elements) is from my memory of the source. Unwritten memory holds
zeros here.
"""

import torch
import torch.nn.functional as F

op = "log_softmax"
cell = {"dtype": "fp32", "autocast": "off"}


def ok(input, dim=-1, dtype=None):
    with torch.autocast("cpu", enabled=False):
        return F.log_softmax(input.float(), dim).to(dtype or input.dtype)


def bad(input, dim=-1, dtype=None):
    out = ok(input, dim, dtype)
    if input.dim() == 0 or input.numel() == 0:
        return out
    n = input.shape[dim]
    if n <= 1024 or input.shape[dim % input.dim() + 1 :].numel() != 1:
        return out
    start = input.contiguous().storage_offset() + n * torch.arange(input.numel() // n)
    shift = start % (16 // input.element_size())
    return out.masked_fill((torch.arange(n) >= n - shift[:, None]).view(input.shape), 0)


def trigger():
    torch.manual_seed(0)
    x = torch.rand(32, 65537)
    want = x.double().log_softmax(1)
    assert (ok(x, 1) - want).abs().max() < 1e-4
    assert (bad(x, 1) - want).abs().max() > 1
