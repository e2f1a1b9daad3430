"""flashinfer-ai/flashinfer#4014: the cuDNN attention graph holds the softmax scale as a constant, but the cache of
graphs was not keyed on it. A later call with the same shapes and another scale replayed the first scale. The fix adds
the scale to the key.

Chosen: the prefill of one sequence without a mask. The cache lasts as long as the process, as the real one does.
"""

import torch

from tests.reported.comparing import relative_error

_graphs = {}


def reference(q, k, v, scale):
    """q, k and v are [tokens, heads, dim]."""
    p = (torch.einsum("mhd,nhd->hmn", q.float(), k.float()) * scale).softmax(-1)
    return torch.einsum("hmn,nhd->mhd", p, v.float()).to(q.dtype)


def _build(scale):
    def graph(q, k, v):
        heads_first = (t.float().transpose(0, 1)[None] for t in (q, k, v))
        out = torch.nn.functional.scaled_dot_product_attention(*heads_first, scale=scale)
        return out[0].transpose(0, 1).contiguous().to(q.dtype)

    return graph


def _kernel(q, k, v, scale, fixed):
    assert q.ndim == 3 and k.shape == v.shape and q.shape[1:] == k.shape[1:]
    key = (q.shape, k.shape, q.dtype, scale) if fixed else (q.shape, k.shape, q.dtype)
    if key not in _graphs:
        _graphs[key] = _build(scale)
    return _graphs[key](q, k, v)


def bad(q, k, v, scale):
    return _kernel(q, k, v, scale, False)


def ok(q, k, v, scale):
    return _kernel(q, k, v, scale, True)


def example():
    torch.manual_seed(0)
    return *(torch.randn(64, 4, 128).bfloat16() for _ in range(3)), 128**-0.5


def trigger():
    _graphs.clear()
    assert relative_error(bad(*example()), reference(*example())) < 0.01
    tripled = (*example()[:3], 3 * 128**-0.5)
    for args in (example(), tripled):
        assert relative_error(ok(*args), reference(*args)) < 0.01
    assert relative_error(bad(*tripled), reference(*tripled)) > 0.05
    _graphs.clear()
