"""vllm-project/vllm#49294: MLA prefill attends to the cached context in chunks and merges them. A later chunk can hold
no keys for a short request, yet the backend may return a finite log-sum-exp there, so the merge gave weight to an
undefined output. The fix sets those entries to minus infinity.

Chosen: only the context part, on padded keys; chunks of 64; an empty row gets a zero output and a log-sum-exp of 0;
every request has some context. Rests on the report's text alone.
"""

import torch

from tests.reported.comparing import relative_error

CHUNK = 64


def reference(q, k, v, context_lens):
    scores = torch.einsum("bthd,bshd->bhts", q.float(), k.float()) * q.shape[-1] ** -0.5
    padding = torch.arange(k.shape[1]) >= context_lens[:, None]
    weights = scores.masked_fill(padding[:, None, None], -torch.inf).softmax(-1)
    return torch.einsum("bhts,bshd->bthd", weights, v.float()).to(q.dtype)


def _backend(q, k, v, lengths):
    live = torch.arange(k.shape[1]) < lengths[:, None]
    scores = torch.einsum("bthd,bshd->bths", q.float(), k.float()) * q.shape[-1] ** -0.5
    scores = torch.where(live[:, None, None], scores, -torch.inf)
    out = torch.einsum("bths,bshd->bthd", scores.softmax(-1), torch.where(live[..., None, None], v.float(), 0))
    empty = (lengths <= 0)[:, None, None, None]
    return out.masked_fill(empty, 0), scores.logsumexp(-1, keepdim=True).masked_fill(empty, 0)


def _kernel(q, k, v, context_lens, fixed):
    assert context_lens.min() > 0 and context_lens.max() <= k.shape[1]
    out, lse = _backend(q, k[:, :CHUNK], v[:, :CHUNK], context_lens)
    for start in range(CHUNK, int(context_lens.max()), CHUNK):
        part, part_lse = _backend(q, k[:, start : start + CHUNK], v[:, start : start + CHUNK], context_lens - start)
        if fixed:
            part_lse = part_lse.masked_fill((context_lens <= start)[:, None, None, None], -torch.inf)
        out = out * torch.sigmoid(lse - part_lse) + part * torch.sigmoid(part_lse - lse)
        lse = torch.logaddexp(lse, part_lse)
    return out.to(q.dtype)


def bad(q, k, v, context_lens):
    return _kernel(q, k, v, context_lens, False)


def ok(q, k, v, context_lens):
    return _kernel(q, k, v, context_lens, True)


def example():
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, length, 4, 32).bfloat16() for length in (8, 128, 128))
    return q, k, v, torch.tensor([128, 96], dtype=torch.int32)


def trigger():
    assert relative_error(ok(*example()), reference(*example())) < 1e-2
    args = *example()[:3], torch.tensor([128, 3], dtype=torch.int32)
    assert relative_error(ok(*args), reference(*args)) < 1e-2
    assert relative_error(bad(*args), reference(*args)) > 0.1
