"""vllm-project/vllm#56196: the causal convolution reads the state of a sequence from one cache block and should write
the new state to another. The branch for a chunk shorter than the state stores through the pointer that it read
from, which spoils the shared block and leaves its own unwritten.

Chosen: the two blocks of each sequence are given directly; every sequence has an initial state; SiLU and no bias;
states are read before any is written.
"""

import torch
import torch.nn.functional as F

in_place = ["states"]


def reference(x, weight, states, starts, read, write):
    before, outs = states.clone(), []
    for i, part in enumerate(x.split(starts.diff().tolist(), 1)):
        full = torch.cat([before[read[i]], part], 1)
        outs.append(F.silu(F.conv1d(full[None], weight[:, None], groups=len(weight))[0]))
        states[write[i]] = full[:, part.shape[1] :]
    return torch.cat(outs, 1)


def _kernel(x, weight, states, starts, read, write, fixed):
    keep, bounds, blocks = weight.shape[1] - 1, starts.tolist(), torch.cat([read, write])
    assert keep >= 1 and states.shape[1:] == (len(x), keep) and len(read) == len(write) == len(bounds) - 1
    assert bounds[0] == 0 and bounds[-1] == x.shape[1] and (starts.diff() > 0).all()
    assert ((blocks >= 0) & (blocks < len(states))).all() and len(write.unique()) == len(write)
    initial, out = states[read.long()], x.new_empty(x.shape)
    for i in range(len(read)):
        lo, hi = bounds[i], bounds[i + 1]
        window = torch.cat([initial[i], x[:, lo:hi]], 1).float()
        acc = sum(weight[:, j, None].float() * window[:, j : j + hi - lo] for j in range(keep + 1))
        out[:, lo:hi] = F.silu(acc)
        if hi - lo >= keep:
            states[write[i]] = x[:, hi - keep : hi]
        else:  # shift the old state left
            states[write[i] if fixed else read[i]] = window[:, hi - lo :]
    return out


def bad(x, weight, states, starts, read, write):
    return _kernel(x, weight, states, starts, read, write, fixed=False)


def ok(x, weight, states, starts, read, write):
    return _kernel(x, weight, states, starts, read, write, fixed=True)


def example():
    torch.manual_seed(0)
    x, weight, states = (torch.randn(shape).bfloat16() for shape in ((64, 96), (64, 4), (8, 64, 3)))
    indices = ([0, 32, 48, 96], [0, 2, 4], [1, 3, 5])
    return x, weight, states, *(torch.tensor(i, dtype=torch.int32) for i in indices)


def _right(kernel, x, weight, states, *indices):
    mine, exact = states.clone(), states.double()
    got, want = kernel(x, weight, mine, *indices), reference(x.double(), weight.double(), exact, *indices)
    return torch.allclose(got.double(), want, rtol=1e-2, atol=1e-3) and torch.equal(mine.double(), exact)


def trigger():
    args = example()
    assert _right(ok, *args)
    args[3][2] = 34  # a chunk of two tokens
    assert _right(ok, *args)
    assert not _right(bad, *args)
