"""Results that are surely wrong. If the comparison passes one, then a kernel's pass says nothing."""

import math

import torch

from conformance.oracle.compare import budget_used_by_rows, compare
from conformance.oracle.expected_tensor import ExpectedTensor
from conformance.spec import policy
from conformance.spec.formats import NumberFormat

_ZERO = 1e-7  # of the budget; a result that is zero by construction keeps only fp64's error, far below fp32's


def resolution(expected: ExpectedTensor, working: NumberFormat) -> float | None:
    """The relative error that uses up the whole budget, or inf if a decoy passes. None if the truth is zero."""
    truth = expected.truth
    if expected.integers is not None:
        nothing = torch.zeros_like(truth, dtype=expected.outline.dtype if expected.outline else torch.int64)
        return None if not truth.any() else 0.0 if compare(nothing, expected, math.inf).budget_used > 1 else math.inf
    # Zeros are the truth scaled by an error of 100%, and the budget that a scaling uses is in proportion to it.
    zeros = truth.masked_fill(truth.isfinite(), 0)
    if (used := budget_used_by_rows(zeros, expected) if truth.numel() else 0) <= 1:
        return None if used < _ZERO else 1.0 if compare(zeros, expected, math.inf).budget_used > 1 else math.inf
    moved = truth.flatten(0, -2).roll(1, 0).view(truth.shape) if truth.dim() > 1 else None
    if moved is not None and budget_used_by_rows(moved, expected) <= 1:
        error = compare(moved, expected, math.inf)
        if error.budget_used <= 1 and error.relative > policy.SURELY_WRONG * working.eps:
            return math.inf
    return 0.0 if expected.is_exact else 1 / used
