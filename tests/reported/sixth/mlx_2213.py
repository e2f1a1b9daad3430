"""ml-explore/mlx#2213: the looped logsumexp, used for long rows, pads its last read with the lowest finite float
instead of -inf. The padding counts in the sum, so a row of -inf gives a finite result.

Chosen: 1024 threads of four reads each; the running maximum of a thread is taken in one step.
"""

import torch
import torch.nn.functional as F

THREADS, READS, LOOPED_ABOVE = 1024, 4, 4096


def reference(x):
    return torch.logsumexp(x, -1)


def _kernel(x, fixed):
    n = x.shape[-1]
    assert n > 0
    row = x.to(torch.promote_types(x.dtype, torch.float32))
    lowest = torch.finfo(row.dtype).min
    looped = n > LOOPED_ABOVE
    threads = THREADS if looped else -(-n // READS)
    row = F.pad(row, (0, -n % (threads * READS)), value=lowest if looped and not fixed else -torch.inf)
    row = row.unflatten(-1, (-1, threads, READS))
    thread_max = row.amax((-3, -1)).clamp(min=lowest)
    thread_sum = (row - thread_max[..., None, :, None]).exp().sum((-3, -1))
    top = thread_max.amax(-1)
    total = (thread_sum * (thread_max - top[..., None]).exp()).sum(-1)
    return torch.where(top.isinf(), top, total.log() + top).to(x.dtype)


def bad(x):
    return _kernel(x, False)


def ok(x):
    return _kernel(x, True)


def example():
    return (torch.randn(8, 1024),)


def trigger():
    torch.manual_seed(0)
    for x in (*example(), torch.randn(2, 5000)):
        assert torch.allclose(ok(x).double(), reference(x.double()), atol=1e-5)
    masked = torch.full((5000,), -torch.inf)
    assert ok(masked) == reference(masked.double()) == -torch.inf
    assert bad(masked).isfinite()
