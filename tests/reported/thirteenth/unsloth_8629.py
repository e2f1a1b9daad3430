"""unslothai/unsloth#8629: the grouped GEMM needs gather indices only when it permutes its input or output, and they
default to None. The wrapper flattens them regardless, so the documented default crashes.

Chosen: the forward only; the real kernel's limits on tile sizes are left out.
"""

import torch

from tests.reported.comparing import outputs_agree


def reference(x, w, m_sizes, topk, gather_indices=None, permute_x=False, permute_y=False):
    rows = x[gather_indices.flatten() // topk] if permute_x else x
    y = torch.cat([part @ expert.T for part, expert in zip(rows.split(m_sizes.tolist()), w, strict=True)])
    return y[gather_indices.flatten().argsort()] if permute_y else y


def _kernel(x, w, m_sizes, topk, gather_indices, permute_x, permute_y, fixed):
    assert x.ndim == 2 and w.ndim == 3 and x.shape[1] == w.shape[2] and topk > 0 and not (permute_x and permute_y)
    assert x.dtype == w.dtype and x.dtype in (torch.float16, torch.bfloat16, torch.float32)
    total = len(x) * topk if permute_x else len(x)
    assert m_sizes.shape == (len(w),) and (m_sizes >= 0).all() and m_sizes.sum() == total
    if permute_x or permute_y:
        assert gather_indices is not None and gather_indices.flatten().sort().values.tolist() == list(range(total))
    if gather_indices is not None or not fixed:
        gather_indices = gather_indices.reshape(-1)
    y, start = x.new_zeros(total, w.shape[1]), 0
    for expert, size in zip(w, m_sizes.tolist(), strict=True):
        rows = torch.arange(start, start + size)
        acc = x[gather_indices[rows] // topk if permute_x else rows].float() @ expert.float().T
        y[gather_indices[rows] if permute_y else rows] = acc.to(x.dtype)
        start += size
    return y


def bad(x, w, m_sizes, topk, gather_indices=None, permute_x=False, permute_y=False):
    return _kernel(x, w, m_sizes, topk, gather_indices, permute_x, permute_y, fixed=False)


def ok(x, w, m_sizes, topk, gather_indices=None, permute_x=False, permute_y=False):
    return _kernel(x, w, m_sizes, topk, gather_indices, permute_x, permute_y, fixed=True)


def example():
    torch.manual_seed(0)
    experts = torch.rand(16, 4).topk(2).indices.flatten()
    x, w = torch.randn(32, 64).bfloat16(), (0.1 * torch.randn(4, 32, 64)).bfloat16()
    return x, w, experts.bincount(minlength=4).int(), 2, experts.argsort(stable=True)


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-2)


def trigger():
    assert _right(ok, example())
    x, *rest = example()
    assert _right(ok, (x[:16], *rest, True)) and _right(ok, (x, *rest, False, True))
    args = example()[:4]
    assert _right(ok, args)
    try:
        bad(*args)
    except AttributeError:
        return
    raise AssertionError("the faulty kernel did not crash")
