"""A tensor's error, as a multiple of its floor."""

import math
from dataclasses import dataclass, field, replace

import numpy
import torch
from torch import Tensor

from conformance.oracle.bias import biases, by_chance, sample
from conformance.oracle.floor import Due, chunks
from conformance.oracle.rounding import LEAST_JITTER, jitter_variance
from conformance.oracle.ties import Ties
from conformance.spec.budget import ELEMENT_LIMIT, PART_LIMIT, WHOLE_LIMIT, Bound, budget_used

_LEAST_PART = 32
_MOST_STRAYS = 0.01  # of a tensor's elements
_MORE_THAN_DRAWN = 3  # times the change of a result's size that the draws have seen
_ONE_IN = 10_000  # so many elements may have a floor of its own that is too tight by chance
_HEAVY_TAIL = 3  # by which the worst of so many may then be further off, where sound formulas cancel differently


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
    # If only some elements fail: how many, and the worst one's multiple of its floor. For a bias, its relative size.
    finer: tuple[int, float] | None = None

    @property
    def budget_used(self) -> float:
        return budget_used(self.whole, self.part)

    @property
    def whole_budget_used(self) -> float:
        """Without the tests of single elements and of bias."""
        return budget_used(self.whole, 0 if self.finer else self.part)


def compare(got: Tensor, due: Due, largest: float, scale: float = 1) -> Error:
    """Judge `got` / `scale`. It may be inf only where it would reach `largest`."""
    if not got.numel():
        return Error(0.0, 0.0, 0.0, 0.0)
    error = replace(_measure(got, due, largest / scale, scale), size=got.numel())
    if error.budget_used > 1 and any((part.abs() * scale >= largest).any() for (part,) in chunks(due.truth)):
        return replace(error, bound=replace(error.bound, overflows_at=largest))
    return error


def has_about_the_same_elements(got: Tensor, due: Due) -> bool:
    """For a result whose size near ties can change: in number and in their total magnitude."""
    spare, (own, true) = (
        _MORE_THAN_DRAWN * due.unsettled,
        (each.double().nan_to_num(0, 0, 0).abs() for each in (got, due.truth)),
    )
    largest = max(each.max().item() if each.numel() else 0 for each in (own, true))
    rounding = WHOLE_LIMIT * due.variance.double().sqrt().sum()
    return abs(own.numel() - true.numel()) <= spare and bool(
        (own.sum() - true.sum()).abs() <= spare * largest + rounding
    )


def _measure(got: Tensor, due: Due, largest: float, scale: float) -> Error:
    truth, variance = due.truth, due.variance.double()
    if due.integers is not None and not got.is_floating_point():
        error = (got.long() - due.integers).double().contiguous()
    else:
        error = got.to(torch.float64, memory_format=torch.contiguous_format, copy=True).div_(scale).sub_(truth)
    if not error.sum().isfinite():
        overflows = truth.abs() + PART_LIMIT * variance.sqrt() >= largest
        excused = truth.isnan() | (overflows & got.isinf() & (got.sign() == truth.sign()))
        if (wrong := ~error.isfinite() & ~excused).any():
            bound = Bound(scale * WHOLE_LIMIT * variance[~overflows].mean().sqrt().item())
            rest = error.masked_fill(wrong | excused, 0).square().sum() / variance[~(wrong | excused)].sum()
            not_finite = (int(wrong.sum()), rest.nan_to_num(0).sqrt().item())
            first = _worst(got, truth, wrong.int(), scale)
            return Error(math.inf, math.inf, math.inf, math.inf, first, bound=bound, not_finite=not_finite)
        error, variance = error.masked_fill_(excused, 0), variance.masked_fill(excused, 0)
    relative, max_abs = _plain_errors(error, due)
    squared, mean_variance = error.square_(), variance.mean().item()
    if not mean_variance > 0:  # every element is excused
        return Error(0.0, 0.0, 0.0, 0.0)
    if due.ties and due.integers is not None and not got.is_floating_point():
        _forgive_ties_(squared, got.long(), due.integers, due.ties, due.kinks)
    elif due.kinks is not None:
        _forgive_kinks_(squared, variance, due.kinks, got.dtype)
    whole = math.sqrt(squared.mean().item() / mean_variance)
    size = _row_size(got)
    row_variances = _row_means(variance, size).clamp(min=mean_variance)
    worst, row = (_row_means(squared, size) / row_variances).max(0)
    part = math.sqrt(worst.item())
    fails = budget_used(whole, part) > 1
    element = (
        _worst(
            got, truth if due.integers is None else due.integers, squared.div_(variance.clamp(min=mean_variance)), scale
        )
        if fails
        else None
    )
    bound = Bound(scale * WHOLE_LIMIT * math.sqrt(mean_variance))
    if fails and whole <= WHOLE_LIMIT:
        start = min(int(row) * size, got.numel() - size)
        bound = Bound(scale * PART_LIMIT * row_variances[row].sqrt().item(), (start, start + size))
    found = Error(whole, part, relative, scale * max_abs, element, scale * whole * math.sqrt(mean_variance), bound)
    if fails or not got.is_floating_point():
        return found
    rows = _Rows(size, row_variances)
    return _wrong_elements(found, got, due, scale, squared, rows) or _wrong_bias(found, got, due, scale) or found


@dataclass(frozen=True)
class _Rows:
    size: int
    variances: Tensor


def _wrong_elements(found: Error, got: Tensor, due: Due, scale: float, squared: Tensor, rows: _Rows) -> Error | None:
    """One element that is far off for its row, or several that are for themselves."""
    limit = ELEMENT_LIMIT * max(1, found.whole)
    places = torch.cat([part > limit**2 * own for part, own in chunks(squared, due.variance)]).nonzero().flatten()
    if not len(places):
        return None
    row, misses = places // rows.size, squared.view(-1)[places]
    floors = [
        each.reshape(-1)[places].double() for each in (due.variance, due.kinks, due.disturbed) if each is not None
    ]
    # Another formula in fp32 may be off by a roundoff of the large elements.
    large = _row_means(due.truth.nan_to_num(0, 0, 0).square_(), rows.size)[row]
    own = torch.stack(floors).amax(0) + jitter_variance(LEAST_JITTER) * large
    if due.may_cancel:  # then only those that are lost altogether count for themselves
        own = own.where(got.reshape(-1)[places] == 0, own.maximum(rows.variances[row]))
    spared = got.numel() // _ONE_IN + (0 if due.kinks is None else int(due.kinks.count_nonzero()))
    tail = _HEAVY_TAIL**2 if due.may_cancel and spared else 1
    tests = [(own, spared)] + [(tail * own.maximum(rows.variances[row]), 0)] * (due.kinks is None)
    for floor, spare in tests:
        if (count := int(((ratios := (misses / floor).sqrt_()) > limit).sum())) > spare:
            worst = int(ratios.argmax())
            at, times = int(places[worst]), ratios[worst].item()
            return replace(
                found,
                part=PART_LIMIT * times / limit,
                worst=_element(got, due.truth, at, scale),
                bound=Bound(scale * limit * floor[worst].sqrt().item(), (at, at + 1), "element"),
                finer=(count, times),
            )
    return None


def _wrong_bias(found: Error, got: Tensor, due: Due, scale: float) -> Error | None:
    if due.bias is None or due.kinks is not None:
        return None
    rows, truth = sample(got), sample(due.truth)
    assert rows is not None
    assert truth is not None
    for kind, errors in biases(rows / scale, truth).items():
        if (bias := abs(errors.mean().item())) > due.bias and bias > (limit := max(due.bias, by_chance(errors))):
            return replace(
                found,
                part=PART_LIMIT * bias / limit,
                worst=_element(got, due.truth, int((errors * errors.mean()).argmax()), scale),
                bound=Bound(scale * limit, (0, errors.numel()), kind),
                finer=(
                    errors.numel(),
                    errors.mean().item() / truth.nan_to_num(0, 0, 0).abs().mean().clamp(1e-300).item(),
                ),
            )
    return None


def _forgive_kinks_(squared: Tensor, variance: Tensor, kinks: Tensor, dtype: torch.dtype) -> None:
    """Shrink each squared error by what a kink adds to its floor. The other elements keep their tight one."""
    own = variance.clamp(min=variance.mean())
    # Where most elements feel some kink, a few draws say little about which.
    spread = kinks.mean() * (int(kinks.count_nonzero()) / kinks.numel()) ** 2 if dtype.is_floating_point else 0
    squared.mul_(own / (own + kinks + spread))
    strays = squared.view(-1).topk(_stray_count(kinks, dtype))
    squared.view(-1)[strays.indices[strays.values <= PART_LIMIT**2 * kinks.max()]] = 0


def _forgive_ties_(squared: Tensor, got: Tensor, truth: Tensor, ties: Ties, kinks: Tensor | None) -> None:
    kinks = torch.zeros_like(squared) if kinks is None else kinks
    possible, right, may_stray = ties.judge(got, truth, kinks > 0)
    flat = squared.view(-1).masked_fill_(right, 0)
    if may_stray:
        flat[(possible & (flat > 0)).nonzero().flatten()[: _stray_count(kinks, got.dtype)]] = 0


def _stray_count(kinks: Tensor, dtype: torch.dtype) -> int:
    """Of three near-equal values, the draws may never have picked the one that the kernel did."""
    return math.ceil(
        min(int(kinks.count_nonzero()) / (4 if dtype.is_floating_point else 50), kinks.numel() * _MOST_STRAYS)
    )


def _plain_errors(error: Tensor, due: Due) -> tuple[float, float]:
    """The relative and the largest absolute error, against the reference in fp32 if there is one."""
    norm = distance = largest = 0.0
    plain = due.truth if due.fp32 is None else due.fp32
    for miss, true, reference in chunks(error, due.truth, plain):
        reference = reference.double()
        if due.fp32 is not None:
            miss = miss + (true - reference)
        if not reference.sum().isfinite():
            miss, reference = miss.nan_to_num(0, 0, 0), reference.nan_to_num(0, 0, 0)
        norm, distance = norm + reference.dot(reference).item(), distance + miss.dot(miss).item()
        largest = max(largest, *(abs(each.item()) for each in miss.aminmax()))
    return math.sqrt(distance / norm) if norm else math.inf if distance else 0.0, largest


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


def _worst(got: Tensor, truth: Tensor, badness: Tensor, scale: float) -> Element:
    return _element(got, truth, int(badness.argmax()), scale)


def _element(got: Tensor, truth: Tensor, place: int, scale: float) -> Element:
    index = [int(each) for each in numpy.unravel_index(place, got.shape)]
    true = truth[tuple(index)].item()
    return Element(got[tuple(index)].item(), true * scale if truth.is_floating_point() else true, index)
