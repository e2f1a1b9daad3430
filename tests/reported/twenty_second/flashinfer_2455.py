"""flashinfer-ai/flashinfer#2455, merged as #2456: when a draw selects nothing, top-k sampling falls back on the last
token with positive probability, a variable that is set only if there is one. On a row of NaNs it kept whatever shared
memory held, and the kernel used that as an index into the probabilities. The fix returns token 0.

Chosen: the uniform draws are an argument, one a round, as in the library's earlier interface; one pivot a round; the
stale value is a large integer, and the wild read raises. I saw the few lines of the fix quoted in review.
"""

import torch

from tests.reported.comparing import raises_a

STALE = 0x3E99999A


def reference(probs, uniform, top_k):
    """Rejection sampling: draw among the tokens likelier than the last rejected one, until one is in the top k."""
    out = []
    for row, draws in zip(probs.float(), uniform.float().T, strict=True):
        token, pivot = 0, 0.0
        for u in draws:
            allowed = row > pivot
            if not allowed.any():
                break
            cdf = row.where(allowed, 0).cumsum(0)
            past = allowed & (cdf > u * cdf[-1])
            token = int(past.nonzero()[0] if past.any() else allowed.nonzero()[-1])
            pivot = row[token]
            if (row > pivot).sum() < top_k:
                break
        out.append(token)
    return torch.tensor(out, dtype=torch.int32)


def _kernel(probs, uniform, top_k, fixed):
    batch, vocab = probs.shape
    assert uniform.dim() == 2 and uniform.shape[1] == batch and top_k > 0
    probs, lanes = probs.float().contiguous(), torch.arange(vocab)
    token, pivot, done = torch.zeros(batch, dtype=torch.long), torch.zeros(batch), torch.zeros(batch, dtype=torch.bool)
    for u in uniform.float():
        valid = probs > pivot[:, None]
        cdf = probs.where(valid, 0).cumsum(1)
        drawn = lanes.where(valid & (cdf > u[:, None] * cdf[:, -1:]), vocab).amin(1)
        last_valid = lanes.where(valid, -1).amax(1)
        last_valid = last_valid.masked_fill(last_valid < 0, 0 if fixed else STALE)
        token = token.where(done, drawn.where(drawn < vocab, last_valid))
        pivot = probs.view(-1)[torch.arange(batch) * vocab + token]
        done |= ((probs > pivot[:, None]).sum(1) < top_k) | ~valid.any(1)
        if done.all():
            break
    return token.int()


def bad(probs, uniform, top_k):
    return _kernel(probs, uniform, top_k, False)


def ok(probs, uniform, top_k):
    return _kernel(probs, uniform, top_k, True)


def example():
    torch.manual_seed(0)
    weights = torch.rand(8, 500)
    return weights / weights.sum(1, keepdim=True), torch.rand(32, 8), 10


def trigger():
    poisoned = example()
    poisoned[0][2] = torch.nan
    for args in (example(), poisoned):
        assert torch.equal(ok(*args), reference(*args))
    assert raises_a(IndexError, bad, *poisoned)
