"""fla-org/flash-linear-attention#694: in the backward of gated slot attention, the kernel for the values' gradient
within a chunk loads zero as the cumulative gate of rows beyond the sequence. Against a strongly decayed row the
exponential overflows, and zero times infinity is NaN. The fix masks those rows.

Chosen: that kernel alone, for one sequence, with the gates summed inside. The cause is read from the title and the
diff.
"""

import torch

from tests.reported.comparing import relative_error

CHUNK, SUB = 64, 16


def reference(scores, log_gate, do):
    """scores is [heads, tokens, 64], each token against those of its chunk. The others are [heads, tokens, slots]."""
    dv = torch.zeros(do.shape)
    for start in range(0, do.shape[1], CHUNK):
        size = min(CHUNK, do.shape[1] - start)
        state = torch.zeros(len(do), 0, do.shape[2])
        for s in reversed(range(size)):
            state = torch.cat([do[:, start + s, None].float(), state], 1)
            dv[:, start + s] = (scores[:, start + s : start + size, s, None].float() * state).sum(1)
            state = state * log_gate[:, start + s, None].float().exp()
    return dv.to(do.dtype)


def _kernel(scores, log_gate, do, fixed):
    heads, tokens, slots = do.shape
    assert log_gate.shape == do.shape and scores.shape == (heads, tokens, CHUNK)
    dtype, pad = do.dtype, (0, 0, 0, -tokens % CHUNK)
    a, g, do = (torch.nn.functional.pad(t.float(), pad).unflatten(1, (-1, CHUNK)) for t in (scores, log_gate, do))
    live = (torch.arange(g.shape[1] * CHUNK) < tokens).view(-1, CHUNK, 1)
    held = g.cumsum(2)
    g, dv = torch.where(live, held, 0), torch.zeros_like(do)
    for first in range(0, CHUNK, SUB):
        mine, later = slice(first, first + SUB), slice(first + SUB, CHUNK)
        anchor = held[:, :, first + SUB - 1, None]
        decay = (g[:, :, later] - anchor).exp()
        if fixed:
            decay = torch.where(live[:, later], decay, 0)
        acc = a[:, :, later, mine].mT @ (do[:, :, later] * decay) * (anchor - g[:, :, mine]).exp()
        for j in range(SUB):
            t = first + j
            term = a[:, :, t, mine, None] * do[:, :, t, None] * (g[:, :, t, None] - g[:, :, mine]).exp()
            acc = acc + torch.where((torch.arange(SUB) <= j)[:, None] & live[:, t, None], term, 0)
        dv[:, :, mine] = acc
    return dv.view(heads, -1, slots)[:, :tokens].contiguous().to(dtype)


def bad(scores, log_gate, do):
    return _kernel(scores, log_gate, do, False)


def ok(scores, log_gate, do):
    return _kernel(scores, log_gate, do, True)


def _inputs(tokens, shift):
    torch.manual_seed(0)
    log_gate = torch.nn.functional.logsigmoid(torch.randn(2, tokens, 32) + shift)
    return torch.randn(2, tokens, CHUNK), log_gate, torch.randn(2, tokens, 32)


def example():
    return _inputs(128, 0)


def trigger():
    decayed = _inputs(63, -2)
    for args in (example(), decayed):
        assert relative_error(ok(*args), reference(*args)) < 1e-4
    assert relative_error(bad(*decayed), reference(*decayed)) > 0.05
