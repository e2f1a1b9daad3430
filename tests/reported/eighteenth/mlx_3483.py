"""ml-explore/mlx#3483: adding an array to a 2-D slice on Metal dropped or misplaced updates (reported in #3477). Each
thread handles up to four elements, so the grid's row is shorter than the data's. The flat index was built from the
grid's row length without that factor, and it left the row length out of the third axis's term altogether.

Chosen: at most three axes and unit steps; the update is packed first; the example adds to a run of whole rows. Not from
the text alone: the index formula and the launch were taken from the fixing commit and the source around it.
"""

import torch

kwargs = {"starts": (4, 0)}


def _window(x, update, starts):
    return x[tuple(slice(s, s + n) for s, n in zip(starts, update.shape))]


def reference(x, update, starts):
    out = x.clone()
    _window(out, update, starts).add_(update)
    return out


def _slice_add(x, update, starts, fixed):
    assert 1 <= x.dim() == update.dim() == len(starts) <= 3 and x.dtype == update.dtype
    assert all(s >= 0 and s + n <= size for s, n, size in zip(starts, update.shape, x.shape))
    out = x.clone(memory_format=torch.contiguous_format)
    if update.numel() == 0:
        return out
    axes = []
    for size, step in zip(update.shape, out.stride()):
        if size > 1 and axes and axes[-1][1] == size * step:
            axes[-1] = (axes[-1][0] * size, step)
        elif size > 1:
            axes.append((size, step))
    (depth, z_step), (height, y_step), (width, x_step) = [(1, 0)] * (3 - len(axes)) + axes
    work = next(n for n in (4, 2, 1) if width % n == 0)
    threads = width // work
    z, y, t, j = torch.meshgrid(*(torch.arange(n) for n in (depth, height, threads, work)), indexing="ij")
    row_start = (z * height + y) * threads * work if fixed else z * height + y * threads
    target = sum(s * step for s, step in zip(starts, out.stride())) + z * z_step + y * y_step + (t * work + j) * x_step
    out.view(-1)[target] += update.reshape(-1)[row_start + t * work + j]
    return out


def bad(x, update, starts):
    return _slice_add(x, update, starts, False)


def ok(x, update, starts):
    return _slice_add(x, update, starts, True)


def example():
    torch.manual_seed(0)
    return torch.randn(16, 32), torch.randn(8, 32)


def trigger():
    assert torch.equal(ok(*example(), **kwargs), reference(*example(), **kwargs))
    x, update = torch.ones(32, 32), torch.zeros(16, 16)
    update[8, 8] = -0.212
    want = reference(x, update, (0, 0))
    assert torch.equal(ok(x, update, (0, 0)), want)
    assert bad(x, update, (0, 0))[8, 8] == 1 != want[8, 8]
