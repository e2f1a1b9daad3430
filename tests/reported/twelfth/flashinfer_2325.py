"""flashinfer-ai/flashinfer#2325: when several blocks share a long row, the radix top-k rotates through three
histograms, each round clearing the next. A row whose k covers the vocabulary skips its rounds and the clearing with
them, so the next row of the same blocks starts from old counts and finds the wrong threshold.

Chosen: the renormalising op, in fp32; 132 multiprocessors and 57344 entries to a block; the histograms are zero at the
start of a call; ties with the threshold are kept.
"""

import torch

from tests.reported.comparing import outputs_agree

PROCESSORS, CHUNK = 132, 57344


def reference(probs, k):
    threshold = probs.sort(descending=True).values.gather(1, k.long().clamp(max=probs.shape[1])[:, None] - 1)
    kept = torch.where(probs >= threshold, probs, 0)
    return kept / kept.sum(1, keepdim=True).clamp(min=1e-8)


def _kernel(probs, k, fixed):
    assert probs.ndim == 2 and probs.dtype == torch.float32 and probs.numel() > 0
    assert k.shape == (len(probs),) and (k > 0).all() and ((probs >= 0) & (probs <= 1)).all()
    blocks = -(-probs.shape[1] // CHUNK)
    groups = max(PROCESSORS // blocks, 1)
    histograms, out = torch.zeros(groups, 3, 256, dtype=torch.int64), []
    for turn, (rows, wanted) in enumerate(zip(probs.split(groups), k.long().split(groups), strict=True)):
        keys, state = rows.abs().view(torch.int32).long() + 2**31, histograms[: len(rows)]
        active, prefix = wanted < rows.shape[1], torch.zeros(len(rows), 1, dtype=torch.int64)
        for step, shift in enumerate((24, 16, 8, 0), 4 * turn):
            counts = torch.zeros_like(state[:, 0]).scatter_add(
                1, keys >> shift & 255, (keys >> shift + 8 == prefix) * 1
            )
            if blocks > 1:
                state[active, step % 3] += counts[active]
                counts = state[:, step % 3].clone()
                state[active, (step + 1) % 3] = 0
            above = counts.sum(1, keepdim=True) - counts.cumsum(1)
            digit = (above >= wanted[:, None]).sum(1, keepdim=True)
            prefix, wanted = prefix * 256 + digit, wanted - above.gather(1, digit)[:, 0]
        if fixed:
            state[~active, 4 * (turn + 1) % 3] = 0
        kept = torch.where((keys >= prefix) | ~active[:, None], rows, 0)
        out.append(kept / kept.sum(1, keepdim=True).clamp(min=1e-8))
    return torch.cat(out)


def bad(probs, k):
    return _kernel(probs, k, fixed=False)


def ok(probs, k):
    return _kernel(probs, k, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.randn(4, 1000).softmax(1), torch.randint(1, 100, (4,), dtype=torch.int32)


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-4, atol=1e-9)


def trigger():
    assert _right(ok, example())
    k = torch.randint(1, 1000, (140,), dtype=torch.int32)
    args = torch.rand(140, 60000).softmax(1), k.masked_fill(torch.rand(140) < 0.5, 60000)
    assert _right(ok, args)
    assert not _right(bad, args)
