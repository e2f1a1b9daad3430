"""pytorch/pytorch#38839: log_softmax adds log(sum) to the row maximum before subtracting, so a large offset rounds
it away.

The order of operations is inferred from the whole-number outputs in the report.
"""

import torch
import torch.nn.functional as F

op = "log_softmax"
cell = {"dtype": "fp32", "autocast": "off"}


def ok(input, dim=-1, dtype=None):
    with torch.autocast("cpu", enabled=False):
        return F.log_softmax(input.float(), dim).to(dtype or input.dtype)


def bad(input, dim=-1, dtype=None):
    if input.numel() == 0:
        return ok(input, dim, dtype)
    with torch.autocast("cpu", enabled=False):
        x = input.float()
        top = x.detach().amax(dim, keepdim=True)
        return (x - (top + (x - top).exp().sum(dim, keepdim=True).log())).to(dtype or input.dtype)


def trigger():
    torch.manual_seed(0)
    x = torch.rand(4, 3) - 1e7
    want = x.double().log_softmax(1)
    assert (ok(x, 1) - want).abs().max() < 1e-5
    assert (bad(x, 1) - want).abs().max() > 0.05
