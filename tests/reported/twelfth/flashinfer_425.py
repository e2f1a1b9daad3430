"""flashinfer-ai/flashinfer#425: after the accepted prefix, chain speculative sampling draws one more token from the
surplus of the target's distribution over the draft's. It loads both from the first position of the request and not from
the position where the chain stopped.

Chosen: the uniform draws are an argument, as they were then, so the op is deterministic; one block spans the
vocabulary; unused places hold -1.
"""

import torch

from tests.reported.comparing import outputs_agree


def reference(draft, tokens, uniform, target):
    batch, steps, vocab = draft.shape
    out = torch.full((batch, steps + 1), -1, dtype=torch.int32)
    for b, row in enumerate(tokens.tolist()):
        t = 0
        while t < steps and uniform[b, t] * draft[b, t, row[t]] < target[b, t, row[t]]:
            out[b, t], t = row[t], t + 1
        running = (target[b, t] - (draft[b, t] if t < steps else 0)).relu().cumsum(0)
        out[b, t] = (running <= uniform[b, min(t + 1, steps)] * running[-1]).sum().clamp(max=vocab - 1)
    return out


def _kernel(draft, tokens, uniform, target, fixed):
    batch, steps, vocab = draft.shape
    assert tokens.shape == (batch, steps) and uniform.shape == target.shape[:2] == (batch, steps + 1)
    assert target.shape[2:] == (vocab,) and draft.numel() > 0 and ((tokens >= 0) & (tokens < vocab)).all()
    assert all(a.dtype == torch.float32 and ((a >= 0) & (a <= 1)).all() for a in (draft, uniform, target))
    p, q = (a.gather(2, tokens.long()[..., None])[..., 0] for a in (draft, target))
    stop = (uniform[:, :steps] * p < q).long().cumprod(1).sum(1)
    row, pos = torch.arange(batch), stop if fixed else torch.zeros_like(stop)
    drafted = torch.where((stop < steps)[:, None], draft[row, pos.clamp(max=steps - 1)], 0)
    running = (target[row, pos] - drafted).relu().cumsum(1)
    level = uniform[row, (stop + 1).clamp(max=steps)] * running[:, -1]
    out = torch.full((batch, steps + 1), -1, dtype=torch.int32)
    out[:, :steps] = torch.where(torch.arange(steps) < stop[:, None], tokens.int(), -1)
    out[row, stop] = (running <= level[:, None]).sum(1).clamp(max=vocab - 1).int()
    return out


def bad(draft, tokens, uniform, target):
    return _kernel(draft, tokens, uniform, target, fixed=False)


def ok(draft, tokens, uniform, target):
    return _kernel(draft, tokens, uniform, target, fixed=True)


def _inputs(batch, steps, vocab):
    draft, target = (a / a.sum(-1, keepdim=True) for a in (torch.rand(batch, n, vocab) for n in (steps, steps + 1)))
    return draft, torch.randint(vocab, (batch, steps), dtype=torch.int32), torch.rand(batch, steps + 1), target


def example():
    torch.manual_seed(0)
    return _inputs(4, 3, 111)


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 0)


def trigger():
    assert _right(ok, example())
    args = _inputs(19, 5, 500)
    assert _right(ok, args)
    assert not _right(bad, args)
