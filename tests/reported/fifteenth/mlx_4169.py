"""ml-explore/mlx#4169: log_softmax is x - logsumexp(x). The log of the sum is added to the largest logit and rounded at
that magnitude before the logit is taken off again, so large logits lose their normaliser.

Chosen: a logsumexp that works in fp32 and rounds its result to the type of the input.
"""

import torch

from tests.reported.comparing import outputs_agree


def reference(x, axis=-1):
    return x.to(torch.promote_types(x.dtype, torch.float32)).log_softmax(axis).to(x.dtype)


def _kernel(x, axis, fixed):
    assert x.numel() > 0 and -x.ndim <= axis < x.ndim and x.dtype in (torch.float16, torch.bfloat16, torch.float32)
    if fixed:
        x = x - x.detach().amax(axis, keepdim=True)
    return x - x.float().logsumexp(axis, keepdim=True).to(x.dtype)


def bad(x, axis=-1):
    return _kernel(x, axis, fixed=False)


def ok(x, axis=-1):
    return _kernel(x, axis, fixed=True)


def example():
    torch.manual_seed(0)
    return (torch.randn(4, 32),)


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-5, atol=1e-6)


def trigger():
    assert _right(ok, example())
    args = (torch.randn(4, 32) + 1e6,)
    assert _right(ok, args)
    assert not _right(bad, args)
