"""sgl-project/sglang#11579: the chunked LoRA kernels are kept in a cache of the project's own, whose key leaves out the
number of segments. Triton specialises on that argument all the same, so a kernel built for one count was reused for
others and gave wrong results.

Chosen: the shrink kernel; the specialisation that matters turns a count of 1 into a constant, after which programs for
later segments return at once and leave their rows unwritten; the key is the weights' rank and width and the dtype. The
cache lasts between calls, so the fault depends on which call came first. Rests on the report's text alone.
"""

import torch

from tests.reported.comparing import relative_error

_built_for_one_segment = {}


def reference(x, weights, bounds, adapters):
    """Rows bounds[i] to bounds[i + 1] of x are projected by weights[adapters[i]], which is [rank, width]."""
    per_row = adapters.long().repeat_interleave(bounds.diff().long())
    return torch.einsum("tk,trk->tr", x.float(), weights[per_row].float()).to(x.dtype)


def _kernel(x, weights, bounds, adapters, fixed):
    count, rank, width = weights.shape
    segments = len(adapters)
    assert x.shape[1] == width and x.dtype == weights.dtype and ((adapters >= 0) & (adapters < count)).all()
    assert bounds.shape == (segments + 1,) and bounds[0] == 0 and bounds[-1] == len(x) and (bounds.diff() >= 0).all()
    if not fixed and _built_for_one_segment.setdefault((rank, width, x.dtype), segments == 1):
        segments = min(segments, 1)
    out = torch.empty(len(x), rank, dtype=x.dtype)
    for segment in range(segments):
        rows = slice(int(bounds[segment]), int(bounds[segment + 1]))
        out[rows] = x[rows].float() @ weights[int(adapters[segment])].float().T
    return out


def bad(x, weights, bounds, adapters):
    return _kernel(x, weights, bounds, adapters, False)


def ok(x, weights, bounds, adapters):
    return _kernel(x, weights, bounds, adapters, True)


def example():
    torch.manual_seed(0)
    x, weights = torch.randn(40, 256).half(), (torch.randn(3, 16, 256) / 16).half()
    return x, weights, torch.tensor([0, 16, 28, 40]).int(), torch.tensor([0, 1, 2]).int()


def trigger():
    x, weights, bounds, adapters = args = example()
    single = (x[:16], weights, bounds[:2], adapters[:1])
    _built_for_one_segment.clear()
    bad(*single)
    after_single = bad(*args)
    _built_for_one_segment.clear()
    assert relative_error(after_single, reference(*args)) > 0.1
    for call in (single, args):
        assert relative_error(ok(*call), reference(*call)) < 2e-3
