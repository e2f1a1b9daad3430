"""ggml-org/llama.cpp#2665: the CUDA softmax exponentiates its input without subtracting the row's maximum. Scores
that carry an ALiBi bias reach the thousands, overflow and give NaN.

Chosen: a warp of 32 lanes strides over each row, and lanes past the end contribute nothing.
"""

import torch
import torch.nn.functional as F

WARP = 32


def reference(x):
    return x.softmax(-1)


def _softmax(x, fixed):
    assert x.dtype == torch.float32 and x.ndim >= 1 and x.shape[-1] > 0
    cols = x.shape[-1]
    lanes = F.pad(x, (0, -cols % WARP), value=-torch.inf).unflatten(-1, (-1, WARP))
    if fixed:
        lanes = lanes - lanes.amax(-2, keepdim=True).amax(-1, keepdim=True)
    e = lanes.exp()
    total = e.sum(-2, keepdim=True).sum(-1, keepdim=True)
    return (e / total).flatten(-2)[..., :cols].contiguous()


def bad(x):
    return _softmax(x, False)


def ok(x):
    return _softmax(x, True)


def example():
    return (torch.randn(4, 16, 64),)


def trigger():
    def right(kernel, x):
        return torch.allclose(kernel(x).double(), reference(x.double()), rtol=1e-4, atol=1e-8)

    torch.manual_seed(0)
    assert right(ok, *example())
    scores = torch.randn(2, 4096) + 0.5 * torch.arange(4096)
    assert right(ok, scores) and bad(scores).isnan().any()
