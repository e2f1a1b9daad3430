"""A tensor's error, as a multiple of its floor."""

import math
from dataclasses import dataclass, field, replace

import numpy
import torch
from torch import Tensor

from conformance.oracle.floor import Due
from conformance.spec.budget import PART_LIMIT, WHOLE_LIMIT, Bound, budget_used

_LEAST_PART = 32


@dataclass(frozen=True)
class Element:
    got: float
    due: float
    index: list[int]


@dataclass(frozen=True)
class Error:
    whole: float
    part: float
    relative: float
    max_abs: float
    worst: Element | None = None  # None when the error is within its budget
    rms: float = math.inf
    bound: Bound = field(default_factory=Bound)
    size: int = 0
    not_finite: tuple[int, float] | None = None  # how many elements wrongly are not, and `whole` over the rest

    @property
    def budget_used(self) -> float:
        return budget_used(self.whole, self.part)


def compare(got: Tensor, due: Due, largest: float) -> Error:
    """Judge `got`, which may be inf only where the truth reaches `largest`."""
    error = replace(_measure(got, due, largest), size=got.numel())
    if error.budget_used > 1 and (due.truth.abs() >= largest).any():
        return replace(error, bound=replace(error.bound, overflows_at=largest))
    return error


def _measure(got: Tensor, due: Due, largest: float) -> Error:
    got, truth, variance, fp32 = got.double(), due.truth, due.variance, due.fp32.double()
    error, plain = got - truth, got - fp32
    if not error.sum().isfinite():
        overflows = truth.abs() + PART_LIMIT * variance.sqrt() >= largest
        excused = truth.isnan() | (overflows & got.isinf() & (got.sign() == truth.sign()))
        if (wrong := ~error.isfinite() & ~excused).any():
            limit = WHOLE_LIMIT * variance[~overflows].mean().sqrt().item()
            rest = error.masked_fill(wrong | excused, 0).square().sum() / variance[~(wrong | excused)].sum()
            not_finite = (int(wrong.sum()), rest.nan_to_num(0).sqrt().item())
            first = _worst(got, truth, wrong.int())
            return Error(math.inf, math.inf, math.inf, math.inf, first, bound=Bound(limit), not_finite=not_finite)
        error, plain = error.masked_fill(excused, 0), plain.masked_fill(excused, 0)
        variance = variance.masked_fill(excused, 0)
    squared, mean_variance = error.square_(), variance.mean().item()
    if not mean_variance > 0:  # every element is excused, or there is none
        return Error(0.0, 0.0, 0.0, 0.0)
    whole = math.sqrt(squared.mean().item() / mean_variance)
    size = _row_size(got)
    row_variances = _row_means(variance, size).clamp(min=mean_variance)
    worst, row = (_row_means(squared, size) / row_variances).max(0)
    part = math.sqrt(worst.item())
    norm, distance = _norm(fp32), _norm(plain)
    norm = norm if math.isfinite(norm) else _norm(fp32.nan_to_num(0, 0, 0))
    relative = distance / norm if norm else math.inf if distance else 0.0
    fails = budget_used(whole, part) > 1
    element = _worst(got, truth, squared / variance.clamp(min=mean_variance)) if fails else None
    bound = Bound(WHOLE_LIMIT * math.sqrt(mean_variance))
    if fails and whole <= WHOLE_LIMIT:
        start = min(int(row) * size, got.numel() - size)
        bound = Bound(PART_LIMIT * row_variances[row].sqrt().item(), (start, start + size))
    return Error(whole, part, relative, plain.abs_().max().item(), element, whole * math.sqrt(mean_variance), bound)


def _norm(values: Tensor) -> float:
    flat = values.flatten()
    return math.sqrt(flat.dot(flat).item())


def _row_size(values: Tensor) -> int:
    """The last dimension, with short rows merged. A vector's elements count as rows."""
    width = values.shape[-1] if values.dim() > 1 else 1
    return min(width * math.ceil(_LEAST_PART / width), values.numel())


def _row_means(values: Tensor, size: int) -> Tensor:
    """A last row that would be short reaches back into the one before."""
    flat = values.flatten()
    rest = flat.numel() % size
    means = flat[: flat.numel() - rest].view(-1, size) @ flat.new_full((size,), 1 / size)
    return torch.cat([means, flat[-size:].mean(0, keepdim=True)]) if rest else means


def _worst(got: Tensor, truth: Tensor, badness: Tensor) -> Element:
    index = [int(each) for each in numpy.unravel_index(int(badness.argmax()), got.shape)]
    return Element(got[tuple(index)].item(), truth[tuple(index)].item(), index)
