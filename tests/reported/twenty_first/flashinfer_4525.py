"""flashinfer-ai/flashinfer#4525: the XQA decode kernel pads a group of heads to a multiple of 8 and loads their
attention sinks in pairs. It clamped the number of the pair, not of the element, to the last head, so the padding lanes
read past the end of the sinks.

Chosen: a dense cache, one query a request. The stray values feed lanes that are never stored, so the fault shows only
as a memory error: an allocation is rounded up to 512 bytes, and a load beyond that raises.
"""

import torch
import torch.nn.functional as F

from tests.reported.comparing import raises_a, relative_error


def reference(q, k, v, sinks):
    group = q.shape[1] // k.shape[1]
    keys, values = (t.float().repeat_interleave(group, 1) for t in (k, v))
    scores = torch.einsum("bhd,bhsd->bhs", q.float(), keys) * q.shape[-1] ** -0.5
    p = torch.cat([scores, sinks.float()[:, None].expand(len(q), -1, 1)], -1).softmax(-1)
    return torch.einsum("bhs,bhsd->bhd", p[..., :-1], values).to(q.dtype)


def _load(t, offsets):
    """Read through t's pointer. The slack after the storage repeats its last element."""
    size, at = t.untyped_storage().nbytes(), t.storage_offset() + offsets
    if (at * t.element_size() >= -(-size // 512) * 512).any():
        raise RuntimeError("illegal memory access")
    memory = t.as_strided((size // t.element_size(),), (1,), 0)
    return memory[at.clamp(max=len(memory) - 1)]


def _kernel(q, k, v, sinks, fixed):
    kv_heads, group = k.shape[1], q.shape[1] // k.shape[1]
    assert sinks.shape == (kv_heads * group,) == q.shape[1:2] and sinks.is_contiguous() and sinks.dtype == torch.float32
    lane = torch.arange(-(-group // 8) * 8)
    rows = F.pad(q.float().unflatten(1, (kv_heads, group)), (0, 0, 0, len(lane) - group))
    s = rows @ k.float().mT * q.shape[-1] ** -0.5
    top = s.amax(-1, keepdim=True)
    p = (s - top).exp()
    at = lane.clamp(max=group - 1) if fixed else (lane // 2).clamp(max=group - 1) * 2 + lane % 2
    sink = _load(sinks, torch.arange(kv_heads)[:, None] * group + at)
    out = p @ v.float() / (p.sum(-1, keepdim=True) + (sink[..., None] - top).exp())
    return out[:, :, :group].flatten(1, 2).to(q.dtype)


def bad(q, k, v, sinks):
    return _kernel(q, k, v, sinks, False)


def ok(q, k, v, sinks):
    return _kernel(q, k, v, sinks, True)


def _inputs(kv_heads, group):
    torch.manual_seed(0)
    heads = kv_heads * group
    return torch.randn(2, heads, 64), *(torch.randn(2, kv_heads, 32, 64) for _ in "kv"), torch.randn(heads)


def example():
    return _inputs(2, 4)


def trigger():
    full = _inputs(32, 4)  # The 128 sinks end where their allocation does.
    for args in (example(), full):
        assert relative_error(ok(*args), reference(*args)) < 1e-5
    assert raises_a(RuntimeError, bad, *full)
