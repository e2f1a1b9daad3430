"""A tensor's error, as a multiple of its floor."""

import math
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy
import torch
from torch import Tensor

from conformance.oracle.bias import biases, by_chance, sample
from conformance.oracle.expected_tensor import ExpectedTensor, LastRounding
from conformance.oracle.misses import Misses, Outliers
from conformance.oracle.place import pieces
from conformance.spec import policy
from conformance.spec.budget import Bound, budget_used


@dataclass(frozen=True)
class Element:
    got: float
    expected: float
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
    # If only some elements fail: how many, and the worst one's multiple of its floor. For a bias, its relative size.
    finer: tuple[int, float] | None = None
    is_screened: bool = False  # it is measured against the last rounding alone, so its multiples are upper bounds
    setbacks: tuple[str, ...] = ()  # of its floor

    @property
    def budget_used(self) -> float:
        return budget_used(self.whole, self.part)


def compare(got: Tensor, expected: ExpectedTensor, largest: float, scale: float = 1) -> Error:
    """Judge `got` / `scale`. It may be inf only where it would reach `largest`."""
    error = _measure(Misses(got, expected, largest / scale, scale)) if got.numel() else Error(0.0, 0.0, 0.0, 0.0)
    error = replace(
        error, size=got.numel(), is_screened=isinstance(expected.variance, LastRounding), setbacks=expected.setbacks
    )
    if error.budget_used > 1 and any((part.abs() * scale >= largest).any() for (part,) in pieces(expected.truth)):
        return replace(error, bound=replace(error.bound, overflows_at=largest))
    return error


def budget_used_by_rows(got: Tensor, expected: ExpectedTensor) -> float:
    """Of a finite result, without the tests of single elements and of bias, and without finding the worst."""
    misses = Misses(got, expected, math.inf, 1)
    if not misses.mean_variance > 0:
        return 0.0
    worst_row = (misses.row_squares / misses.row_variances).amax()
    return budget_used(math.sqrt(misses.mean_square / misses.mean_variance), math.sqrt(worst_row))


def has_about_the_same_elements(got: Tensor, expected: ExpectedTensor) -> bool:
    """For a result whose size near ties can change: in number and in their total magnitude."""
    spare = policy.SIZE_OVER_DRAWS * expected.unsettled
    own, true = (each.to(expected.truth).nan_to_num(0, 0, 0).abs() for each in (got, expected.truth))
    largest = max(each.max().item() if each.numel() else 0 for each in (own, true))
    rounding = policy.WHOLE_LIMIT * expected.variance_in(slice(None)).sqrt().sum()
    is_as_large = (own.sum() - true.sum()).abs() <= spare * largest + rounding
    return abs(own.numel() - true.numel()) <= spare and bool(is_as_large)


def _measure(misses: Misses) -> Error:
    whole = math.sqrt(misses.mean_square / misses.mean_variance) if misses.mean_variance > 0 else 0.0
    if misses.not_finite:
        return _not_finite(misses, whole)
    if not misses.mean_variance > 0:  # every element is excused
        return Error(0.0, 0.0, 0.0, 0.0)
    scale, floor, by_row = misses.scale, math.sqrt(misses.mean_variance), misses.row_squares / misses.row_variances
    part, bound = math.sqrt(by_row.amax()), Bound(scale * policy.WHOLE_LIMIT * floor)
    found = Error(whole, part, misses.relative, scale * misses.max_abs, None, scale * whole * floor, bound)
    if found.budget_used <= 1:
        return _wrong_element(found, misses) or _wrong_bias(found, misses) or _wrong_total(found, misses) or found
    if whole <= policy.WHOLE_LIMIT:
        row, size = int(by_row.argmax()), misses.row_size
        start = min(row * size, misses.got.numel() - size)
        bound = Bound(scale * policy.PART_LIMIT * math.sqrt(misses.row_variances[row]), (start, start + size))
    worst = _worst_place(misses)
    if misses.expected.is_exact:  # other elements may rightly differ, at a tie
        bound = Bound(0.0, (worst, worst + 1))
    return replace(found, worst=_element(misses, worst), bound=bound)


def _worst_place(misses: Misses) -> int:
    found: list[tuple[float, int]] = []
    for piece in misses.pieces():
        ratio, at = misses.squared(piece).div_(piece.variance.clamp(min=misses.mean_variance)).max(0)
        found.append((ratio.item(), piece.span.start + int(at)))
    return max(found, key=lambda each: each[0])[1]


def _not_finite(misses: Misses, rest: float) -> Error:
    expected, places, total, count = misses.expected, [], 0.0, 0
    for piece in misses.pieces():
        if piece.not_finite is not None and piece.not_finite.any():
            places.append(piece.span.start + int(piece.not_finite.int().argmax()))
        variance = expected.variance_in(piece.span)
        overflows = expected.truth.view(-1)[piece.span].abs() + policy.PART_LIMIT * variance.sqrt() >= misses.largest
        total, count = total + variance.masked_fill(overflows, 0).sum().item(), count + int((~overflows).sum())
    bound = Bound(misses.scale * policy.WHOLE_LIMIT * math.sqrt(total / max(count, 1)))
    first = _element(misses, places[0])
    return Error(math.inf, math.inf, math.inf, math.inf, first, bound=bound, not_finite=(misses.not_finite, rest))


def _wrong_element(found: Error, misses: Misses) -> Error | None:
    """Several elements that are far off for themselves, or else one that is for its row too."""
    if (outliers := misses.outliers()) is None:
        return None
    got, expected = misses.got, misses.expected
    for_the_row = outliers.floors.maximum(misses.row_variances[outliers.places // misses.row_size])
    # Where formulas cancel differently, only the elements that are lost altogether count for themselves.
    own = (
        outliers.floors.where(got.reshape(-1)[outliers.places] == 0, for_the_row)
        if expected.may_cancel
        else outliers.floors
    )
    excused = got.numel() // policy.ELEMENTS_PER_EXCUSE
    tail = policy.HEAVY_TAIL if expected.may_cancel and excused else 1
    excused += 0 if expected.kinks is None else int(expected.kinks.count_nonzero())
    return _over_the_limit(found, misses, replace(outliers, floors=own), excused) or _over_the_limit(
        found, misses, replace(outliers, floors=tail**2 * for_the_row), 0
    )


def _over_the_limit(found: Error, misses: Misses, outliers: Outliers, excused: int) -> Error | None:
    ratios = (outliers.squared / outliers.floors).sqrt_()
    if (count := int((ratios > policy.ELEMENT_LIMIT).sum())) <= excused:
        return None
    worst = int(ratios.argmax())
    at, times = int(outliers.places[worst]), ratios[worst].item()
    return replace(
        found,
        part=policy.PART_LIMIT * times / policy.ELEMENT_LIMIT,
        worst=_element(misses, at),
        bound=Bound(misses.scale * policy.ELEMENT_LIMIT * math.sqrt(outliers.floors[worst]), (at, at + 1), "element"),
        finer=(count, times),
    )


def _wrong_bias(found: Error, misses: Misses) -> Error | None:
    expected = misses.expected
    if expected.bias is None or (rows := sample(misses.got)) is None or (truth := sample(expected.truth)) is None:
        return None
    rows = rows / misses.scale
    if expected.kinks is not None and (kinks := sample(expected.kinks)) is not None:
        rows = rows.where(kinks == 0, truth)
    for kind, errors in biases(rows, truth).items():
        sound = expected.bias[kind == "outward" and errors.mean().item() > 0]
        if (bias := abs(errors.mean().item())) > sound and bias > (limit := max(sound, by_chance(errors))):
            return _biased(found, misses, errors, truth, limit, kind)
    return None


def _wrong_total(found: Error, misses: Misses) -> Error | None:
    """Tied elements may share a gradient in any way, as long as their shares add up to it."""
    if not misses.expected.keeps_total:
        return None
    errors, truth = torch.cat([each.error for each in misses.pieces()]), misses.expected.truth
    limit = policy.WHOLE_LIMIT * math.sqrt(misses.mean_variance)
    return _biased(found, misses, errors, truth, limit, "shift") if errors.mean().abs() > limit else None


def _biased(
    found: Error, misses: Misses, errors: Tensor, truth: Tensor, limit: float, kind: Literal["shift", "outward"]
) -> Error:
    mean, magnitude = errors.mean().item(), truth.nan_to_num(0, 0, 0).abs().mean().clamp(1e-300).item()
    return replace(
        found,
        part=policy.PART_LIMIT * abs(mean) / limit,
        worst=_element(misses, int((errors * mean).argmax())),
        bound=Bound(misses.scale * limit, (0, errors.numel()), kind),
        finer=(errors.numel(), mean / magnitude),
    )


def _element(misses: Misses, place: int) -> Element:
    got, expected = misses.got, misses.expected
    index = tuple(int(each) for each in numpy.unravel_index(place, got.shape))
    true = expected.truth[index].item() * misses.scale if expected.integers is None else expected.integers[index].item()
    return Element(got[index].item(), true, [*index])
