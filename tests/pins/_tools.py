"""The record of a pin, and what the cases are made of."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy
import torch

from conformance import verify
from conformance.checking.checks import BUILT_IN
from conformance.deriving.profiles import KINDS

PASS, FAIL, NOT_JUDGED = "pass", "fail", "not judged"


@dataclass(frozen=True)
class Pin:
    """`tighter` accuses the sound kernel and `looser` misses the faulty one, whichever is the larger."""

    tighter: float
    looser: float
    sound: Callable
    faulty: Callable
    cleared: str = PASS  # the sound kernel, by default
    accused: str = FAIL
    caught: str = FAIL  # the faulty kernel, by default
    missed: str = PASS


def outcome(verdict):
    return PASS if verdict.ok else FAIL if verdict.failures else NOT_JUDGED


def judge(kernel, reference, *args, also=None, **settings):
    """Forward and backward on the example, and `also` one further check or derived profile."""
    stress = also in (*KINDS, "other_batches")  # without it, rows are not regrouped
    skip = {*BUILT_IN, *KINDS} - {"runs", "forward", "backward", also}
    return verify(kernel, reference, args, stress=stress, skip=skip, **settings)


def randn(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def bf16(*shape, seed=0):
    return randn(*shape, seed=seed).bfloat16()


def stored(value):
    """Rounded to bf16 and held in fp32. So is its gradient."""
    return value.bfloat16().float()


def running_sum(x, lanes=1):
    """Of each row, in fp32. PyTorch's own order depends on the processor."""
    terms = x.unflatten(-1, (-1, lanes)).numpy()
    return torch.tensor(numpy.add.accumulate(numpy.add.accumulate(terms, -2)[..., -1, :], -1)[..., -1])


def with_gradient(x, change):
    """`x` itself, whose gradient passes through `change`."""
    x = x.view_as(x)
    if x.requires_grad:
        x.register_hook(change)
    return x


def softmax(x):
    return x.softmax(-1)


def softmax_by_log(x):
    return stored(x.float().log_softmax(-1)).exp().to(x.dtype)


def layer_norm(x):
    return torch.nn.functional.layer_norm(x, x.shape[-1:])
