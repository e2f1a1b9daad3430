"""ml-explore/mlx#4044: the cumulative maximum combines two values with one ordered comparison, which is false for NaN,
so a NaN is dropped where it should spread to the rest of the row.

Chosen: the inclusive scan of the last axis, with four values to a thread and one SIMD group at a time.
"""

import torch
import torch.nn.functional as F

from tests.reported.comparing import outputs_agree

READS, LANES = 4, 32


def reference(x):
    return x.cummax(-1).values


def _kernel(x, fixed):
    def combine(a, b):
        larger = torch.where(a >= b, a, b)
        return torch.where(a.isnan() | b.isnan(), torch.nan, larger) if fixed else larger

    def shift(t, by):
        return F.pad(t[..., :-by], (by, 0), value=-torch.inf)

    length = x.shape[-1]
    padded = F.pad(x.reshape(-1, length), (0, -length % (READS * LANES)), value=-torch.inf)
    values = padded.reshape(padded.shape[0], -1, LANES, READS).clone()
    for i in range(1, READS):
        values[..., i] = combine(values[..., i], values[..., i - 1])
    totals = values[..., -1]
    for by in (1, 2, 4, 8, 16):
        totals = combine(totals, shift(totals, by))
    values = combine(values, shift(totals, 1)[..., None])
    for group in range(1, values.shape[1]):
        values[:, group] = combine(values[:, group], values[:, group - 1, -1:, -1:])
    return values.flatten(1)[:, :length].reshape(x.shape)


def bad(x):
    return _kernel(x, fixed=False)


def ok(x):
    return _kernel(x, fixed=True)


def example():
    torch.manual_seed(0)
    return (torch.randn(8, 256),)


def trigger():
    assert outputs_agree(reference, ok, example(), 0)
    x = torch.tensor([1.0, 3.0, torch.nan, 5.0, 4.0])
    assert bad(x).tolist() == [1, 3, 3, 5, 5]
    assert not outputs_agree(reference, bad, (x,), 0)
    assert outputs_agree(reference, ok, (x,), 0)
