"""A result's misses, summed by row in one pass over its pieces. Only a few numbers leave its device."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from conformance.oracle.expected_tensor import ExpectedTensor
from conformance.oracle.place import spans
from conformance.oracle.rounding import jitter_variance
from conformance.spec import policy


@dataclass(frozen=True)
class Piece:
    span: slice
    error: Tensor
    variance: Tensor  # both are 0 where the element is excused
    not_finite: Tensor | None  # where it wrongly is; its error is then 0 too


@dataclass(frozen=True)
class Outliers:
    """The elements that are far off for their own floors."""

    places: Tensor
    squared: Tensor
    floors: Tensor


class Misses:
    """Of `got` / `scale`, which may be inf only where it would reach `largest`."""

    def __init__(self, got: Tensor, expected: ExpectedTensor, largest: float, scale: float) -> None:
        self.got, self.expected, self.largest, self.scale = got.to(expected.truth.device), expected, largest, scale
        self._flat = self.got.reshape(-1)
        self.row_size = size = _row_size(got)
        self.not_finite = 0
        totals, extremes, rows, self._excess = [], [], [], []
        for piece in self.pieces():
            self.not_finite += 0 if piece.not_finite is None else int(piece.not_finite.sum())
            distance, norm, most = self._plain_errors(piece)
            squared = self.squared(piece)
            totals.append(torch.stack([squared.sum(), piece.variance.sum(), distance, norm]))
            extremes.append(most)
            rows.append(torch.stack([_row_means(squared, size), _row_means(piece.variance, size)]))
            self._excess.append(squared.sub_(piece.variance, alpha=policy.ELEMENT_LIMIT**2).amax())
        summed, variance, distance, norm, self.max_abs = torch.cat(
            [torch.stack(totals).sum(0), torch.stack(extremes).amax()[None]]
        ).tolist()
        self.mean_square, self.mean_variance = summed / got.numel(), variance / got.numel()
        self.relative = math.sqrt(distance / norm) if norm else math.inf if distance else 0.0
        self.row_squares, own = torch.cat(rows, 1)
        self.row_variances = own.clamp(min=self.mean_variance)

    def pieces(self) -> Iterator[Piece]:
        return map(self._piece, self._spans())

    def outliers(self) -> Outliers | None:
        has_any = (torch.stack(self._excess) > 0).tolist() if self.got.is_floating_point() else []
        found = [self._outliers(self._piece(span)) for span in itertools.compress(self._spans(), has_any)]
        return Outliers(*map(torch.cat, zip(*found, strict=True))) if found else None

    def _spans(self) -> list[slice]:
        """Each holds whole rows. What kinks and ties forgive is reckoned over the whole tensor."""
        expected, count = self.expected, len(self._flat)
        parts = (
            spans(expected.truth, self.row_size) if expected.kinks is None and not expected.ties else [slice(0, count)]
        )
        if count - parts[-1].start < self.row_size:
            parts[-2:] = [slice(parts[-2].start, count)]
        return parts

    def squared(self, piece: Piece) -> Tensor:
        """Its errors' squares, less what kinks and ties forgive. It uses the piece up."""
        squared, expected = piece.error.square_(), self.expected
        if expected.ties and expected.integers is not None and not self.got.is_floating_point():
            self._forgive_ties_(squared)
        elif expected.kinks is not None:
            self._forgive_kinks_(squared, piece.variance, expected.kinks.reshape(-1))
        return squared

    def _piece(self, span: slice) -> Piece:
        expected, got = self.expected, self._flat[span]
        truth, variance = expected.truth.view(-1)[span], expected.variance_in(span)
        if expected.integers is not None and not got.is_floating_point():
            return Piece(span, (got.long() - expected.integers.view(-1)[span]).double(), variance, None)
        error = got.to(torch.float64, copy=True)
        error = (error if self.scale == 1 else error.div_(self.scale)).sub_(truth)
        if math.isfinite(error.sum()):
            return Piece(span, error, variance, None)
        got, overflows = got.double(), truth.abs() + policy.PART_LIMIT * variance.sqrt() >= self.largest
        overflows &= not expected.is_exact  # a quantiser that saturates means it
        excused = truth.isnan() | (got == truth) | (overflows & got.isinf() & (got.sign() == truth.sign()))
        if expected.outline is None:  # a gradient at a pole, where the sign of a zero decides what it is
            excused |= truth.isinf() & ~got.isfinite()
        if expected.flips is not None:
            excused |= expected.flips.reshape(-1)[span] & (got.isinf() ^ truth.isinf()) & ~got.isnan()
        wrong = ~error.isfinite() & ~excused
        return Piece(span, error.masked_fill_(excused | wrong, 0), variance.masked_fill(excused | wrong, 0), wrong)

    def _plain_errors(self, piece: Piece) -> tuple[Tensor, Tensor, Tensor]:
        """Two sums of squares and the largest error, against the reference in fp32 if there is one."""
        miss, reference = piece.error, self.expected.truth.view(-1)[piece.span]
        if self.expected.fp32 is not None:
            plain = self.expected.fp32.reshape(-1)[piece.span].to(reference)
            miss, reference = (miss + (reference - plain)).nan_to_num_(0, 0, 0), plain
        if piece.not_finite is not None or self.expected.fp32 is not None:
            reference = reference.nan_to_num(0, 0, 0)
        least, most = miss.aminmax()
        return miss.dot(miss), reference.dot(reference), torch.maximum(-least, most)

    def _outliers(self, piece: Piece) -> tuple[Tensor, Tensor, Tensor]:
        expected, limit, squared = self.expected, policy.ELEMENT_LIMIT**2, self.squared(piece)
        places = (squared > limit * piece.variance).nonzero().flatten()
        wider = [each.reshape(-1)[piece.span] for each in (expected.kinks, expected.disturbed) if each is not None]
        floors = torch.stack([each[places].double() for each in (piece.variance, *wider)]).amax(0)
        # Another formula in fp32 may be off by a roundoff of the large elements.
        large = _row_means(expected.truth.view(-1)[piece.span].nan_to_num(0, 0, 0).square_(), self.row_size)
        floors += jitter_variance(policy.FP32_JITTER) * large[places // self.row_size]
        kept = squared[places] > limit * floors
        return places[kept] + piece.span.start, squared[places[kept]], floors[kept]

    def _forgive_kinks_(self, squared: Tensor, variance: Tensor, kinks: Tensor) -> None:
        """Shrink each squared error by what a kink adds to its floor. The other elements keep their tight one."""
        own = variance.clamp(min=variance.mean())
        # Where most elements feel some kink, a few draws say little about which.
        share = 0 if self.expected.is_exact else int(kinks.count_nonzero()) / len(kinks)
        squared.mul_(own / (own + kinks + kinks.mean() * share**2))
        strays = squared.topk(self._stray_count(kinks))
        squared[strays.indices[strays.values <= policy.PART_LIMIT**2 * kinks.max()]] = 0

    def _forgive_ties_(self, squared: Tensor) -> None:
        expected = self.expected
        assert expected.ties is not None
        assert expected.integers is not None
        kinks = torch.zeros_like(expected.truth) if expected.kinks is None else expected.kinks
        possible, right, may_stray = expected.ties.judge(self.got.long(), expected.integers, kinks > 0)
        squared.masked_fill_(right, 0)
        if may_stray:
            squared[(possible & (squared > 0)).nonzero().flatten()[: self._stray_count(kinks)]] = 0

    def _stray_count(self, kinks: Tensor) -> int:
        """Of three near-equal values, the draws may never have picked the one that the kernel did."""
        share = policy.STRAY_INTEGERS if self.expected.is_exact else policy.STRAY_VALUES
        return math.ceil(min(int(kinks.count_nonzero()) * share, kinks.numel() * policy.MOST_STRAYS))


def _row_size(values: Tensor) -> int:
    """The last dimension, with short rows merged. A vector's elements count as rows."""
    width = values.shape[-1] if values.dim() > 1 else 1
    return min(width * math.ceil(policy.SHORTEST_ROW / width), values.numel())


def _row_means(flat: Tensor, size: int) -> Tensor:
    """A last row that would be short reaches back into the one before."""
    rest = len(flat) % size
    means = flat[: len(flat) - rest].view(-1, size) @ flat.new_full((size,), 1 / size)
    return torch.cat([means, flat[-size:].mean(0, keepdim=True)]) if rest else means
