"""ggml-org/llama.cpp#10496: in the Vulkan group norm each thread ends its loop one group after its own start, not at
the end of the group. Unless the group is a multiple of the 512 threads, the mean and variance take in elements of
the next group.

Chosen: reads past the tensor give zero; the stray stores lose to those of the group that owns the elements; the
groups divide the channels.
"""

import torch
import torch.nn.functional as F

from tests.reported.comparing import outputs_agree

THREADS = 512


def reference(x, groups, eps=1e-6):
    grouped = x.reshape(x.shape[0], groups, -1)
    centred = grouped - grouped.mean(-1, keepdim=True)
    return (centred * (centred.square().mean(-1, keepdim=True) + eps).rsqrt()).view(x.shape)


def _kernel(x, groups, eps, fixed):
    assert x.dtype == torch.float32 and x.ndim == 4 and x.shape[1] % groups == 0
    size = x[0].numel() // groups
    first = torch.arange(x.shape[0] * groups)[:, None, None] * size
    start = first + torch.arange(THREADS)
    col = start + torch.arange(0, size, THREADS)[:, None]  # group, step, thread
    live = col < (first if fixed else start) + size
    loaded = F.pad(x.flatten(), (0, THREADS))[col]
    mean = torch.where(live, loaded, 0).sum(1, keepdim=True).sum(2, keepdim=True) / size
    centred = torch.where(live, loaded - mean, 0)
    variance = centred.square().sum(1, keepdim=True).sum(2, keepdim=True) / size
    return (centred * (variance + eps).rsqrt()).flatten(1)[:, :size].reshape(x.shape)


def bad(x, groups, eps=1e-6):
    return _kernel(x, groups, eps, fixed=False)


def ok(x, groups, eps=1e-6):
    return _kernel(x, groups, eps, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.randn(2, 64, 16, 16), 32


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-4, atol=1e-5)


def trigger():
    assert _right(ok, example())
    args = (torch.rand(1, 1280, 9, 9) * 2 - 1, 32)
    assert _right(ok, args)
    assert not _right(bad, args)
