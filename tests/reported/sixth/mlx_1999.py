"""ml-explore/mlx#1999: causal attention takes its key-block limit from the end of the padded query tile and does
not cap it at the number of key blocks. It loads values past the end, and a zero weight times garbage can be NaN.

Chosen: loads past the end follow v's strides through its storage, and memory past the storage holds NaN; the keys
loaded there are masked, so they are not modelled; a query tile does all its key blocks in one step.
"""

import torch
import torch.nn.functional as F

BQ = 32


def reference(q, k, v):
    visible = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).tril(k.shape[2] - q.shape[2])
    return (q * q.shape[-1] ** -0.5 @ k.mT).masked_fill(~visible, -torch.inf).softmax(-1) @ v


def _load_unchecked(v, start, stop):
    memory = v.as_strided((v.untyped_storage().nbytes() // v.element_size(),), (1,), 0)
    memory = F.pad(memory, (0, stop * v.stride(2)), value=torch.nan)
    return memory.as_strided((*v.shape[:2], stop, v.shape[3]), v.stride(), v.storage_offset())[:, :, start:]


def _kernel(q, k, v, fixed):
    (q_len, dim), k_len = q.shape[2:], k.shape[2]
    assert dim in (64, 80, 128) and 0 < q_len <= k_len and k.shape == v.shape == (*q.shape[:2], k_len, dim)
    bk, acc = 32 if dim < 128 else 16, torch.promote_types(q.dtype, torch.float32)
    blocks, offset, tiles = -(-k_len // bk), k_len - q_len, []
    keys, values = (F.pad(t.to(acc), (0, 0, 0, blocks * bk - k_len)) for t in (k, v))
    for start in range(0, q_len, BQ):
        limit = -(-(start + BQ + offset) // bk)
        if fixed:
            limit = min(limit, blocks)
        scores = q[:, :, start : start + BQ].to(acc) * dim**-0.5 @ keys[:, :, : limit * bk].mT
        loaded = values[:, :, : limit * bk]
        if limit > blocks:
            scores = F.pad(scores, (0, (limit - blocks) * bk))
            loaded = torch.cat([loaded, _load_unchecked(v, blocks * bk, limit * bk).to(acc)], 2)
        rows = torch.arange(scores.shape[2], device=q.device) + start + offset
        scores = scores.masked_fill(torch.arange(limit * bk, device=q.device) > rows[:, None], -torch.inf)
        p = (scores - scores.amax(-1, keepdim=True)).exp()
        tiles.append(p @ loaded / p.sum(-1, keepdim=True))
    return torch.cat(tiles, 2).to(q.dtype)


def bad(q, k, v):
    return _kernel(q, k, v, False)


def ok(q, k, v):
    return _kernel(q, k, v, True)


def example():
    return tuple(torch.randn(1, 4, 128, 64, dtype=torch.float16) for _ in range(3))


def trigger():
    torch.manual_seed(0)
    prompt = [torch.randn(1, 4, 40, 128, dtype=torch.float16) for _ in range(3)]
    for fn, args, right in ((ok, example(), True), (ok, prompt, True), (bad, prompt, False)):
        assert torch.allclose(fn(*args).double(), reference(*(a.double() for a in args)), atol=2e-3) == right
