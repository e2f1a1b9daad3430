"""ggml-org/llama.cpp#17891: the CUDA MMA flash attention chose its path for padded, aligned tensors from the shapes
alone. If the strides were not padded as well, the wide copies of that path met misaligned pointers.

Chosen: the path is taken when the number of keys is a multiple of 256 and the head size one of 8; it copies K, V and
the mask 16 bytes at a time, and a misaligned copy is a RuntimeError; both twins send a misaligned first element to
the narrow path. Rests on the report's text alone.
"""

import torch

from tests.reported.comparing import raises_a, relative_error


def reference(q, k, v, mask):
    return ((q.float() @ k.float().mT * q.shape[-1] ** -0.5 + mask.float()).softmax(-1) @ v.float()).to(q.dtype)


def _pitches_aligned(t):
    return all(n == 1 or step * t.element_size() % 16 == 0 for n, step in zip(t.shape[:-1], t.stride()))


def _copy(tile, wide):
    if wide and not _pitches_aligned(tile):
        raise RuntimeError("misaligned address")
    return tile.float()


def _kernel(q, k, v, mask, fixed):
    n, size = k.shape[1:]
    assert k.shape == v.shape and mask.shape == (q.shape[1], n) and all(t.stride(-1) == 1 for t in (k, v, mask))
    wide = n % 256 == 0 and size % 8 == 0 and all(t.storage_offset() * t.element_size() % 16 == 0 for t in (k, v, mask))
    if fixed:
        wide = wide and all(map(_pitches_aligned, (k, v, mask)))
    top, total, acc = torch.full((*q.shape[:2], 1), torch.finfo(torch.float32).min), 0.0, 0.0
    for keys, values, bias in zip(k.split(64, 1), v.split(64, 1), mask.split(64, 1)):
        s = q.float() @ _copy(keys, wide).mT * size**-0.5 + _copy(bias, wide)
        new = torch.maximum(top, s.amax(-1, keepdim=True))
        p, keep = (s - new).exp(), (top - new).exp()
        top, total, acc = new, total * keep + p.sum(-1, keepdim=True), acc * keep + p @ _copy(values, wide)
    return (acc / total).to(q.dtype)


def bad(q, k, v, mask):
    return _kernel(q, k, v, mask, False)


def ok(q, k, v, mask):
    return _kernel(q, k, v, mask, True)


def example():
    torch.manual_seed(0)
    return (
        torch.randn(4, 8, 64),
        torch.randn(4, 256, 64).half(),
        torch.randn(4, 256, 64).half(),
        torch.randn(8, 256).half(),
    )


def trigger():
    view = (*example()[:3], torch.randn(8, 259).half()[:, :256])
    for args in (example(), view):
        assert relative_error(ok(*args), reference(*args)) < 1e-5
    assert raises_a(RuntimeError, bad, *view)
