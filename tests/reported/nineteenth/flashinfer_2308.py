"""flashinfer-ai/flashinfer#2308: the filtered top-k kernel read each row in whole vectors, so where a row's length
ended inside a vector, the scores behind the end competed too and indices beyond the length came back. The fix stops
the vector loop at the last whole vector and reads the rest one at a time.

Chosen: the ragged transform; a stable sort stands for the radix selection; the real order of the indices is
unspecified, so they come back ascending; the example's rows are all full.
"""

import math

import torch


def reference(scores, offsets, lengths, k):
    out = torch.full((len(scores), k), -1, dtype=torch.int32)
    for row, length in enumerate(lengths.tolist()):
        picked = scores[row, :length].argsort(descending=True, stable=True)[:k].sort().values
        out[row, : len(picked)] = picked + offsets[row]
    return out


def _kernel(scores, offsets, lengths, k, fixed):
    assert scores.dim() == 2 and scores.is_contiguous() and offsets.shape == lengths.shape == scores.shape[:1]
    width, lengths = scores.shape[1], lengths.long()[:, None]
    vector, slots = math.gcd(width, 16 // scores.element_size()), torch.arange(k)
    short = torch.where(slots < lengths, slots + offsets[:, None], -1)
    if width <= k:
        return short.int()
    columns = torch.arange(width)
    loaded = columns < lengths if fixed else columns // vector * vector < lengths
    order = scores.masked_fill(~loaded, float("-inf")).argsort(dim=1, descending=True, stable=True)
    return torch.where(lengths <= k, short, order[:, :k].sort(1).values + offsets[:, None]).int()


def bad(scores, offsets, lengths, k):
    return _kernel(scores, offsets, lengths, k, False)


def ok(scores, offsets, lengths, k):
    return _kernel(scores, offsets, lengths, k, True)


def example():
    torch.manual_seed(0)
    offsets = torch.arange(8, dtype=torch.int32) * 1024
    return torch.randn(8, 1024), offsets, torch.full((8,), 1024, dtype=torch.int32), 64


def trigger():
    assert torch.equal(ok(*example()), reference(*example()))
    scores = torch.tensor([[0.5, 1.0, -0.3, -2.0, 1.1, 2.0, 0.3, 0.0]])
    args = scores, torch.zeros(1, dtype=torch.int32), torch.tensor([5], dtype=torch.int32), 4
    assert torch.equal(ok(*args), reference(*args))
    assert bad(*args).max() >= 5 > reference(*args).max()
