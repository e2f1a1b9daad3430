"""An error that all of a tensor's elements share, and how large a sound kernel's may be."""

import math
from collections.abc import Iterable
from typing import Literal

import torch
from torch import Tensor

from conformance.spec import policy
from conformance.spec.formats import NumberFormat

Bias = Literal["shift", "outward"]  # the mean error, and the mean error away from zero
_MOST_ELEMENTS = 2**17


def sample(tensor: Tensor) -> Tensor | None:
    """Its first rows, in fp64, if they are enough to tell a bias from chance."""
    width = tensor.shape[-1] if tensor.dim() > 1 else 1
    rows = min(tensor.numel(), _MOST_ELEMENTS) // max(width, 1)
    if rows < policy.BIAS_FEWEST_ROWS or rows * width < policy.BIAS_FEWEST_ROWS**2 or not tensor.is_floating_point():
        return None
    return tensor.reshape(-1, width)[:rows].double()


def biases(got: Tensor, truth: Tensor) -> dict[Bias, Tensor]:
    """For each, the errors whose mean it is."""
    errors = (got - truth).nan_to_num_(0, 0, 0)
    return {"shift": errors, "outward": errors * truth.sign().nan_to_num_(0)}


def sound_bias(
    truth: Tensor, drawn: Iterable[Tensor], coarsest: NumberFormat, *, has_constant: bool, only_shrinks: bool
) -> tuple[float, float]:
    """Of samples: in general, and away from zero. A kernel that rounds a constant factor scales all elements alike.

    Narrow products lose what saturates or underflows. That excuses no result for being too large.
    """
    roundoff = coarsest.eps / 2 * truth.nan_to_num(0, 0, 0).abs().mean().item()
    stored = coarsest.round(truth)  # equal values err alike
    means = [{kind: it.mean().item() for kind, it in biases(each, truth).items()} for each in (stored, *drawn)]
    seen = max(abs(mean) for each in means for mean in each.values())
    outwards = max(each["outward"] for each in means) if only_shrinks else seen
    general, away = (max(policy.BIAS_LIMIT * roundoff, policy.BIAS_OVER_DRAWS * each) for each in (seen, outwards))
    return general + has_constant * roundoff, away + has_constant * roundoff


def by_chance(errors: Tensor) -> float:
    """How far from zero their mean may be, even if each row or each column errs together."""
    means = [errors.mean(dim) for dim in (0, 1) if errors.shape[1 - dim] > 1]
    return policy.BIAS_SIGMAS * max(torch.std(each).item() / math.sqrt(len(each)) for each in means)
