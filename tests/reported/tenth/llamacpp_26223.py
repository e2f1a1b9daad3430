"""ggml-org/llama.cpp#26223: from 32 tokens on, Metal's expert matmul narrows its fp32 activations to half for the
matrix unit. One above 65504 becomes infinite and ruins the result, which a shorter prompt gets right. The fix scales
the activations into range by a power of two and scales the product back.

Chosen: only the range of half is modelled, not its rounding; the fix has a factor for each row rather than one for the
tensor; fp32 weights.
"""

import torch

from tests.reported.comparing import output_error

MATRIX_TOKENS = 32


def reference(weights, x, ids):
    return (weights[ids] @ x[..., None])[..., 0]


def _kernel(weights, x, ids, fixed):
    assert weights.ndim == x.ndim == 3 and ids.shape == x.shape[:2] and weights.shape[2] == x.shape[2] > 0
    assert x.dtype == torch.float32 and ((ids >= 0) & (ids < len(weights))).all()
    factor = 1.0
    if len(x) >= MATRIX_TOKENS:
        if fixed:
            peak = x.nan_to_num(0, 0, 0).abs().amax(-1, keepdim=True)
            factor = (peak.frexp().exponent - 15).clamp(min=0).float().exp2()
            x = x / factor
        x = torch.where(x.half().isinf(), x.half().float(), x)
    out = torch.zeros(*ids.shape, weights.shape[1])
    for expert in ids.unique().tolist():
        out[ids == expert] = x[ids == expert] @ weights[expert].float().T
    return out * factor


def bad(weights, x, ids):
    return _kernel(weights, x, ids, fixed=False)


def ok(weights, x, ids):
    return _kernel(weights, x, ids, fixed=True)


def example():
    torch.manual_seed(0)
    return 2 * torch.rand(4, 32, 64) - 1, 2 * torch.rand(32, 2, 64) - 1, torch.rand(32, 4).topk(2).indices.int()


def trigger():
    weights, x, ids = example()
    assert output_error(reference, ok, (weights, x, ids)) < 1e-5
    x = 1e5 * x
    assert output_error(reference, ok, (weights, x, ids)) < 1e-5
    assert output_error(reference, bad, (weights, x[:31], ids[:31])) < 1e-5
    assert not bad(weights, x, ids).isfinite().any()
