"""linkedin/Liger-Kernel#1139: in the Ascend softmax backward for rows wider than one block, a program clears its sum of
dy * y once, ahead of its loop over rows. Every row after its first inherits the sums of the rows before.

Chosen: the backward alone, on 40 cores. The same change also altered the step between rows, which #1147 undid; the step
is right here.
"""

import torch

from tests.reported.comparing import outputs_agree

BLOCK, CORES = 8192, 40


def reference(dy, y):
    wide = y.to(torch.promote_types(y.dtype, torch.float32))
    return (wide * (dy - (dy * wide).sum(-1, keepdim=True))).to(y.dtype)


def _kernel(dy, y, fixed):
    assert dy.shape == y.shape and y.ndim >= 1 and y.numel() > 0
    assert dy.dtype == y.dtype and y.dtype in (torch.float16, torch.bfloat16, torch.float32)
    width = y.shape[-1]
    grads, probs = (a.reshape(-1, width).float() for a in (dy, y))
    if width <= BLOCK:
        return (probs * (grads - (grads * probs).sum(1, keepdim=True))).to(y.dtype).reshape(y.shape)
    acc, dx = torch.zeros(CORES, 1), []
    for g, p in zip(grads.split(CORES), probs.split(CORES), strict=True):
        acc = torch.zeros(len(g), 1) if fixed else acc[: len(g)]
        for block in (g * p).split(BLOCK, 1):
            acc = acc + block.sum(1, keepdim=True)
        dx.append(p * (g - acc))
    return torch.cat(dx).to(y.dtype).reshape(y.shape)


def bad(dy, y):
    return _kernel(dy, y, fixed=False)


def ok(dy, y):
    return _kernel(dy, y, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.randn(8, 512), torch.randn(8, 512).softmax(-1)


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-4, atol=1e-6)


def trigger():
    assert _right(ok, example())
    args = torch.randn(64, 9000), (3 * torch.randn(64, 9000)).softmax(-1)
    assert _right(ok, args)
    assert not _right(bad, args)
