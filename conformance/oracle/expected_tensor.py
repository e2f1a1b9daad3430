"""What one result is compared with."""

import functools
import math
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from conformance.oracle.reference import Outline
from conformance.oracle.rounding import jitter_variance
from conformance.oracle.ties import Ties
from conformance.spec import policy
from conformance.spec.formats import NumberFormat


@dataclass(frozen=True)
class LastRounding:
    """The variance of storing a result, and of fp32's own arithmetic. No floor is below it."""

    formats: Collection[NumberFormat]  # none for integers and codes
    roundings: int
    roundoffs: float

    def of(self, truth: Tensor) -> Tensor:
        least = truth.new_full((), policy.FLUSHED**2)
        if not self.formats:
            return least.repeat(len(truth))
        finite = truth if math.isfinite(truth.sum()) else truth.nan_to_num(0, 0, 0)
        spacing = functools.reduce(torch.maximum, (each.spacing(finite) for each in self.formats))
        variance = torch.addcmul(least, spacing, spacing, value=self.roundings / 12, out=spacing)
        return variance.addcmul_(finite, finite, value=jitter_variance(self.roundoffs))


@dataclass(frozen=True)
class ExpectedTensor:
    truth: Tensor  # the reference in fp64, contiguous
    variance: Tensor | LastRounding  # the floor, squared, per element; or the screen, which takes no memory
    fp32: Tensor | None = None  # the reference in fp32, in an fp32 cell, if it has marks and is not huge
    kinks: Tensor | None = None  # the variance that the other side of a kink adds, if any does
    flips: Tensor | None = None  # where the other side of a kink makes a finite element infinite, or the reverse
    keeps_total: bool = False  # its kinks only move a gradient from one of several tied elements to another
    outline: Outline | None = None  # of an output
    # The gradient of an op that mixes elements. Sound formulas for it differ in which terms cancel exactly.
    may_cancel: bool = False
    bias: tuple[float, float] | None = None  # that a sound kernel may have, and away from zero; None if not judged
    disturbed: Tensor | None = None  # the variance that one rounding of each operand gives, when judged `per_element`
    integers: Tensor | None = None  # the truth of a result that has such, since fp64 holds them only up to 2^53
    is_exact: bool = False  # it has no last rounding
    ties: Ties | None = None
    unsettled: int = 0  # by how many elements near ties have changed its size
    setbacks: tuple[str, ...] = ()  # the runs that its floor had to do without

    def variance_in(self, span: slice) -> Tensor:
        if isinstance(self.variance, Tensor):
            return self.variance.reshape(-1)[span].double()
        return self.variance.of(self.truth.view(-1)[span])
