"""Results that are surely wrong. If the comparison passes one, then a kernel's pass says nothing."""

import math

import torch

from conformance.oracle.compare import compare
from conformance.oracle.floor import Due
from conformance.spec.formats import NumberFormat

_ZERO = 1e-7  # of the budget; a result that is zero by construction keeps only fp64's error, far below fp32's
_SURELY_WRONG = 16  # spacings of the working precision


def resolution(due: Due, working: NumberFormat) -> float | None:
    """The relative error that uses up the whole budget, or inf if a decoy passes. None if the truth is zero."""
    truth = due.truth
    if due.integers is not None:
        nothing = torch.zeros(truth.shape, dtype=due.outline.dtype if due.outline else torch.int64)
        return None if not truth.any() else 0.0 if compare(nothing, due, math.inf).budget_used > 1 else math.inf
    # Zeros are the truth scaled by an error of 100%, and the budget that a scaling uses is in proportion to it.
    zeros = compare(truth.masked_fill(truth.isfinite(), 0), due, math.inf)
    if (used := zeros.whole_budget_used) <= 1:
        return None if used < _ZERO else 1.0 if zeros.budget_used > 1 else math.inf
    if truth.dim() > 1:
        swapped = compare(truth.flatten(0, -2).roll(1, 0).view(truth.shape), due, math.inf)
        if swapped.budget_used <= 1 and swapped.relative > _SURELY_WRONG * working.eps:
            return math.inf
    return 1 / used
