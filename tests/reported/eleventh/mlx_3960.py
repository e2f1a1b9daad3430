"""ml-explore/mlx#3960: the gathered matmul for sorted indices flattens its activations to rows, and takes the distance
between them from the stride of the second-to-last axis. That axis has one element, so a contiguous array may give it
any stride, and an inserted axis has a stride of one.

Chosen: one row per index, as on that path; a read past the end of the activations gives zero.
"""

import torch

from tests.reported.comparing import outputs_agree


def reference(a, weights, experts):
    return a @ weights[experts.long()]


def _kernel(a, weights, experts, fixed):
    assert a.ndim == weights.ndim == 3 and a.shape[1:] == (1, weights.shape[1]) and a.dtype == weights.dtype
    assert experts.shape == a.shape[:1] and ((experts >= 0) & (experts < len(weights))).all()
    assert (experts.diff() >= 0).all(), "the indices are sorted"
    a, width = a.contiguous(), a.shape[2]
    places = torch.arange(len(a))[:, None] * (width if fixed else a.stride(1)) + torch.arange(width)
    rows = torch.cat([a.float().flatten(), torch.zeros(1)])[places.clamp(max=a.numel())]
    out = torch.zeros(len(a), weights.shape[2])
    for expert in experts.unique().tolist():
        out[experts == expert] = rows[experts == expert] @ weights[expert].float()
    return out[:, None].to(a.dtype)


def bad(a, weights, experts):
    return _kernel(a, weights, experts, fixed=False)


def ok(a, weights, experts):
    return _kernel(a, weights, experts, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.randn(16, 1, 64), torch.randn(4, 64, 32), torch.randint(4, (16,), dtype=torch.int32).sort().values


def trigger():
    assert outputs_agree(reference, ok, example(), 1e-4)
    a, weights, experts = example()
    args = a.as_strided(a.shape, (64, 1, 1)), weights, experts
    assert outputs_agree(reference, ok, args, 1e-4)
    assert not outputs_agree(reference, bad, args, 1e-4)
