"""NVIDIA/apex#411: FusedLayerNorm gives wrong output for 65536 rows or more.

Inferred from the fix, #412, and the mean error of about 1: the grid exceeds its 65535 limit and nothing is
written. Unwritten memory holds zeros here, and the width is my choice.
"""

import torch
import torch.nn.functional as F

op = "layer_norm"
cell = {"dtype": "fp32", "autocast": "off"}


def ok(input, normalized_shape, weight=None, bias=None, eps=1e-5):
    with torch.autocast("cpu", enabled=False):
        w, b = (None if t is None else t.float() for t in (weight, bias))
        return F.layer_norm(input.float(), normalized_shape, w, b, eps).to(input.dtype)


def bad(input, normalized_shape, weight=None, bias=None, eps=1e-5):
    out = ok(input, normalized_shape, weight, bias, eps)
    rows = input.shape[: input.dim() - len(normalized_shape)].numel()
    return out if rows <= 65535 else out.masked_fill(torch.tensor(True), 0)


def trigger():
    torch.manual_seed(0)
    x, w, b = torch.randn(65536, 16), torch.randn(16), torch.randn(16)
    want = F.layer_norm(x.double(), (16,), w.double(), b.double())
    assert (ok(x, (16,), w, b) - want).abs().max() < 1e-4
    assert (bad(x[:-1], (16,), w, b) - want[:-1]).abs().max() < 1e-4
    assert (bad(x, (16,), w, b) - want).abs().mean() > 0.5
