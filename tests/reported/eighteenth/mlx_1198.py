"""ml-explore/mlx#1198: scattering a 2 by 2 patch into a matrix on the GPU laid its four values in one run that wrapped
into the next row. The kernel specialised for 1-D index arrays added an element's flat position within the update to the
output offset, which is right only where the patch is contiguous in the output.

Chosen: a matrix with one index array per axis; where patches overlap the later one wins; the example scatters single
elements, the commonest use. Not from the text alone: the offset formula was taken from the fix (#1202).
"""

import torch


def reference(x, rows, cols, updates):
    out = x.clone()
    for r, c, patch in zip(rows.tolist(), cols.tolist(), updates):
        out[r : r + patch.shape[0], c : c + patch.shape[1]] = patch
    return out


def _scatter(x, rows, cols, updates, fixed):
    assert x.dim() == 2 and updates.dim() == 3 and rows.shape == cols.shape == updates.shape[:1]
    _, height, width = updates.shape
    assert x.dtype == updates.dtype and height >= 1 and width >= 1
    assert ((rows >= 0) & (rows + height <= x.shape[0]) & (cols >= 0) & (cols + width <= x.shape[1])).all()
    out = x.clone(memory_format=torch.contiguous_format)
    thread = torch.arange(height * width)
    within = thread // width * x.shape[1] + thread % width if fixed else thread
    for i, corner in enumerate((rows.long() * x.shape[1] + cols.long()).tolist()):
        out.view(-1)[corner + within] = updates[i].reshape(-1)
    return out


def bad(x, rows, cols, updates):
    return _scatter(x, rows, cols, updates, False)


def ok(x, rows, cols, updates):
    return _scatter(x, rows, cols, updates, True)


def example():
    torch.manual_seed(0)
    spots = torch.randperm(16 * 32)[:8].int()
    return torch.randn(16, 32), spots // 32, spots % 32, torch.randn(8, 1, 1)


def trigger():
    assert torch.equal(ok(*example()), reference(*example()))
    args = torch.zeros(3, 4), torch.tensor([1]), torch.tensor([2]), torch.arange(1.0, 5.0).view(1, 2, 2)
    assert torch.equal(ok(*args), reference(*args))
    assert bad(*args)[2].tolist() == [3, 4, 0, 0] and reference(*args)[2].tolist() == [0, 0, 3, 4]
