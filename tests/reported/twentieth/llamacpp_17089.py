"""ggml-org/llama.cpp#17089: in the MoE matrix product, the stream-k fixup used the wrong indices to find the output
columns that receive a split tile's partial sums.

Chosen: the wrong index is the column's place within its tile, without the tile's offset (the report does not say
which); unquantised weights; tiles of 64 tokens by all outputs, steps of 32 along k, 82 thread blocks. Rests on the
report's text alone.
"""

import torch

from tests.reported.comparing import relative_error

TILE, STEP, BLOCKS = 64, 32, 82


def reference(x, weights, ids):
    every = torch.einsum("tk,enk->ten", x.float(), weights.float())
    return every[torch.arange(len(x))[:, None], ids.long()].to(x.dtype)


def _kernel(x, weights, ids, fixed):
    assert x.shape[1] == weights.shape[2] and ids.shape[0] == len(x) and ids.min() >= 0 and ids.max() < len(weights)
    flat = ids.flatten().long()
    tiles, steps = -(-max(len(x), int(flat.bincount().max())) // TILE), -(-x.shape[1] // STEP)
    starts = torch.arange(BLOCKS) * (len(weights) * tiles * steps) // BLOCKS
    out = torch.zeros(len(flat), weights.shape[1])
    for expert, weight in enumerate(weights.float()):
        columns = (flat == expert).nonzero().flatten()
        rows, place = x[columns // ids.shape[1]].float(), torch.arange(len(columns))
        first = (expert * tiles + place // TILE) * steps
        # The block that finishes a tile stores its share; what earlier blocks summed goes through the fixup.
        finisher = starts[torch.searchsorted(starts, first + steps) - 1]
        earlier = torch.arange(x.shape[1]) // STEP < (finisher - first)[:, None]
        out[columns] = rows.masked_fill(earlier, 0) @ weight.T
        out.index_add_(0, columns[place if fixed else place % TILE], rows.masked_fill(~earlier, 0) @ weight.T)
    return out.reshape(*ids.shape, -1).to(x.dtype)


def bad(x, weights, ids):
    return _kernel(x, weights, ids, False)


def ok(x, weights, ids):
    return _kernel(x, weights, ids, True)


def example():
    torch.manual_seed(0)
    return torch.randn(32, 256), torch.randn(4, 64, 256), torch.rand(32, 4).topk(2).indices.int()


def trigger():
    assert relative_error(ok(*example()), reference(*example())) < 1e-5
    weights = example()[1]
    args = torch.randn(256, 256), weights, torch.rand(256, 4).topk(2).indices.int()
    assert relative_error(ok(*args), reference(*args)) < 1e-5
    assert relative_error(bad(*args), reference(*args)) > 0.1
