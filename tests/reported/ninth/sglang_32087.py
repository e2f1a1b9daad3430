"""sgl-project/sglang#32087: the sliding window's size counts the keys before the current token, but the Triton decode
path gathers only that many keys in all. Once a sequence outgrows the window, its oldest key in range is lost.

Chosen: gathering and attention are one op, over a pool of single-token slots with grouped heads.
"""

import torch

from tests.reported.comparing import outputs_agree


def reference(q, k_pool, v_pool, slots, lengths, window):
    out = []
    for query, row, length in zip(q, slots, lengths.tolist(), strict=True):
        seen = row[max(length - 1 - window, 0) : length]
        k, v = (a[seen].repeat_interleave(q.shape[1] // a.shape[1], 1) for a in (k_pool, v_pool))
        p = (torch.einsum("hd,khd->hk", query, k) * q.shape[-1] ** -0.5).softmax(-1)
        out.append(torch.einsum("hk,khd->hd", p, v))
    return torch.stack(out)


def _kernel(q, k_pool, v_pool, slots, lengths, window, fixed):
    assert q.ndim == k_pool.ndim == 3 and k_pool.shape == v_pool.shape and q.shape[2] == k_pool.shape[2]
    assert q.shape[1] % k_pool.shape[1] == 0 and lengths.shape == (len(q),) == (len(slots),) and len(q) > 0
    assert window > 0 and ((lengths > 0) & (lengths <= slots.shape[1])).all()
    lengths = lengths.long()[:, None]
    taken = lengths.clamp(max=window + 1 if fixed else window)
    lane = torch.arange(int(taken.max()))
    dead = lane >= taken
    at = slots.gather(1, torch.minimum(lengths - taken + lane, lengths - 1)).long()
    assert ((at >= 0) & (at < len(k_pool))).all()
    k, v = (a[at].float().masked_fill(dead[..., None, None], 0).transpose(1, 2) for a in (k_pool, v_pool))
    scores = q.float().unflatten(1, (k_pool.shape[1], -1)) @ k.mT * q.shape[-1] ** -0.5
    p = scores.masked_fill(dead[:, None, None], -torch.inf).softmax(-1)
    return (p @ v).flatten(1, 2).to(q.dtype)


def _inputs(lengths, window):
    batch, longest = len(lengths), max(lengths)
    k_pool, v_pool = (torch.randn(batch * longest, 2, 64).half() for _ in range(2))
    slots = torch.randperm(batch * longest, dtype=torch.int32).view(batch, longest)
    return torch.randn(batch, 4, 64).half(), k_pool, v_pool, slots, torch.tensor(lengths, dtype=torch.int32), window


def bad(q, k_pool, v_pool, slots, lengths, window):
    return _kernel(q, k_pool, v_pool, slots, lengths, window, fixed=False)


def ok(q, k_pool, v_pool, slots, lengths, window):
    return _kernel(q, k_pool, v_pool, slots, lengths, window, fixed=True)


def example():
    torch.manual_seed(0)
    return _inputs([40, 128], 63)


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 2e-3)


def trigger():
    assert _right(ok, example())
    args = _inputs([500], 127)
    assert _right(ok, args)
    assert not _right(bad, args)
