"""ROCm/aiter#2117: the Sage v2 attention kernel took queries, keys and values to be contiguous, so it addressed wrong
elements of any other view. The fix follows their real strides.

Chosen: non-causal attention over (batch, length, heads, width); the low-bit quantisation is left out and the centring
of the keys is kept; the report names no input, so slices of one fused projection are used; reads past the storage see
zeros. Rests on the report's text alone.
"""

import torch

from tests.reported.comparing import relative_error

BLOCK = 32


def reference(q, k, v):
    scores = torch.einsum("bqhd,bkhd->bhqk", q.float(), k.float()) * q.shape[-1] ** -0.5
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v.float()).to(q.dtype)


def _load(x, fixed):
    _, length, heads, dim = x.shape
    strides = x.stride() if fixed else (length * heads * dim, heads * dim, dim, 1)
    left = x.untyped_storage().nbytes() // x.element_size() - x.storage_offset()
    memory = x.as_strided((left,), (1,))
    if left < x.numel():
        memory = torch.cat([memory, memory.new_zeros(x.numel() - left)])
    return memory.as_strided(x.shape, strides).float().transpose(1, 2)


def _attend(q, k, v, fixed):
    assert q.dim() == 4 and k.shape == v.shape and q.dtype == k.dtype == v.dtype
    assert k.shape[0] == q.shape[0] and k.shape[2:] == q.shape[2:] and q.numel() > 0 and k.numel() > 0
    q32, k32, v32 = (_load(x, fixed) for x in (q, k, v))
    k32 = k32 - k32.mean(2, keepdim=True)
    top = torch.full((*q32.shape[:3], 1), float("-inf"))
    total, acc = torch.zeros_like(top), torch.zeros(q32.shape)
    for keys, values in zip(k32.split(BLOCK, 2), v32.split(BLOCK, 2)):
        scores = q32 @ keys.mT * q.shape[-1] ** -0.5
        new_top = torch.maximum(top, scores.amax(-1, keepdim=True))
        p, shrink = (scores - new_top).exp(), (top - new_top).exp()
        acc, total, top = acc * shrink + p @ values, total * shrink + p.sum(-1, keepdim=True), new_top
    return (acc / total).transpose(1, 2).contiguous().to(q.dtype)


def bad(q, k, v):
    return _attend(q, k, v, False)


def ok(q, k, v):
    return _attend(q, k, v, True)


def example():
    torch.manual_seed(0)
    return tuple(torch.randn(2, 64, 2, 128).bfloat16() for _ in range(3))


def trigger():
    assert relative_error(ok(*example()), reference(*example())) < 1e-2
    args = torch.stack(example(), 2).unbind(2)
    assert relative_error(ok(*args), reference(*args)) < 1e-2
    assert relative_error(bad(*args), reference(*args)) > 0.5
