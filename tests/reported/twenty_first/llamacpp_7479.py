"""ggml-org/llama.cpp#7479: the CUDA flash attention kernels loaded a whole tile of queries from global memory without
a bounds check. With a batch that does not fill the tile, they read past the end. Tiles of one or two are exempt, as
they run only on batches of just that size.

Chosen: the unchecked load is that of Q; tiles of 1, 2, 4, 8 or 32 queries; no mask. The extra rows are never stored,
so the fault shows only as a memory error: an allocation is rounded up to 512 bytes, and a load beyond that raises.
Rests on the report's text alone.
"""

import torch

from tests.reported.comparing import raises_a, relative_error


def reference(q, k, v):
    return ((q.float() @ k.float().mT * q.shape[-1] ** -0.5).softmax(-1) @ v.float()).to(q.dtype)


def _load(t, offsets):
    """Read through t's pointer. The slack after the storage repeats its last element."""
    size, at = t.untyped_storage().nbytes(), t.storage_offset() + offsets
    if (at * t.element_size() >= -(-size // 512) * 512).any():
        raise RuntimeError("illegal memory access")
    memory = t.as_strided((size // t.element_size(),), (1,), 0)
    return memory[at.clamp(max=len(memory) - 1)]


def _kernel(q, k, v, fixed):
    heads, n, size = q.shape
    assert k.shape == v.shape and k.shape[0] == heads and q.stride(2) == 1
    tile = next((t for t in (1, 2, 4, 8) if n <= t), 32)
    row = torch.arange(-(-n // tile) * tile)[:, None]
    at = torch.arange(heads)[:, None, None] * q.stride(0) + row * q.stride(1) + torch.arange(size)
    rows = (_load(q, at.where(row < n, 0)).where(row < n, 0) if fixed else _load(q, at)).float() * size**-0.5
    top, total, acc = torch.full((heads, len(row), 1), -torch.inf), 0.0, 0.0
    for keys, values in zip(k.float().split(64, 1), v.float().split(64, 1)):
        s = rows @ keys.mT
        new = torch.maximum(top, s.amax(-1, keepdim=True))
        p, keep = (s - new).exp(), (top - new).exp()
        top, total, acc = new, total * keep + p.sum(-1, keepdim=True), acc * keep + p @ values
    return (acc / total)[:, :n].to(q.dtype)


def bad(q, k, v):
    return _kernel(q, k, v, False)


def ok(q, k, v):
    return _kernel(q, k, v, True)


def example():
    torch.manual_seed(0)
    return torch.randn(4, 8, 64), torch.randn(4, 256, 64).half(), torch.randn(4, 256, 64).half()


def trigger():
    ragged = (torch.randn(4, 5, 64), *example()[1:])
    for args in (example(), ragged):
        assert relative_error(ok(*args), reference(*args)) < 1e-5
    assert raises_a(RuntimeError, bad, *ragged)
