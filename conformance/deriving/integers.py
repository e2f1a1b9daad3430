"""Indices and offsets: what they must keep to when they, or the tensors that they point into, change."""

import itertools
import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from conformance.deriving.values import some_of

Shapes = Mapping[str, Sequence[int]]
Span = tuple[str, int, int]  # a tensor's axes from one up to another, which an index may take as one
NAMES_COUNTS = re.compile("^(?!.*(cu|offs|ptr)).*(size|count|len|split|_per_)", re.IGNORECASE)
_NAMES_LENGTHS = re.compile("(?!.*(cu|offs|ptr))(.*len|num_)", re.IGNORECASE)
_MOST_BOUNDS = 8  # to try on the reference
_FEWEST_SORTED, _FEWEST_PERMUTED, _FEWEST_RISING = 4, 5, 8  # fewer may be so by chance
_MOST_PERMUTED = 2**20
_POSITIONS = 5000  # past what the half dtypes hold exactly


def is_index(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex()) and tensor.dtype.itemsize >= 4 and tensor.numel() > 1


def is_offsets(name: str, tensor: Tensor, lengths: Collection[int]) -> bool:
    """Such as cumulative sequence lengths, which rise to the length of what they cut up. Lengths may, by chance."""
    rises = is_index(tensor) and tensor.dim() == 1 and (tensor.diff() >= 0).all() and 0 <= tensor[0] < tensor[-1]
    is_by_chance = rises and _NAMES_LENGTHS.match(name) and (tensor[0] or len(tensor) == 2)
    return bool(rises and not is_by_chance) and int(tensor[-1]) in lengths


def are_counts(name: str, tensor: Tensor, lengths: Collection[int]) -> bool:
    """Such as the tokens of each expert, which add up to the length of what they cut up. Indices may, by chance."""
    is_meant = is_index(tensor) and tensor.dim() == 1 and NAMES_COUNTS.search(name) and tensor.min() >= 0
    return bool(is_meant and tensor.max() < tensor.sum()) and int(tensor.sum()) in lengths


def span_length(span: Span, shapes: Shapes) -> int:
    return math.prod(shapes[span[0]][span[1] : span[2]])


def _spans(shapes: Shapes, other_than: str, most_axes: int) -> dict[int, list[Span]]:
    """By their lengths, the shortest first."""
    found: dict[int, list[Span]] = {}
    for name, shape in shapes.items():
        for first, end in itertools.combinations(range(len(shape) + 1), 2):
            if name != other_than and end - first <= most_axes:
                found.setdefault(math.prod(shape[first:end]), []).append((name, first, end))
    return dict(sorted(found.items()))


@dataclass(frozen=True)
class Offsets:
    cuts: Sequence[Span]  # the axes that are as long as their segments together
    form: Literal["starts and end", "ends", "counts"]

    @classmethod
    def of(cls, name: str, tensor: Tensor, shapes: Shapes) -> "Offsets":
        spans = _spans(shapes, name, 1)
        counts = are_counts(name, tensor, spans)
        cuts = spans.get(int(tensor.sum() if counts else tensor[-1]), [])
        if len({owner for owner, *_ in cuts}) < len(cuts):  # a width is as long by chance
            cuts = [each for each in cuts if not 1 < each[2] == len(shapes[each[0]])]
        return cls(cuts, "counts" if counts else "ends" if tensor[0] else "starts and end")

    def segments(self, offsets: Tensor) -> Tensor:
        first = offsets.new_zeros(int(self.form == "ends"))
        return (offsets if self.form == "counts" else offsets.diff(prepend=first)).long()

    def resized(self, offsets: Tensor, length: int, shapes: Shapes) -> Tensor:
        own = self.segments(offsets)
        if len(totals := {span_length(each, shapes) for each in self.cuts} or {int(own.sum())}) > 1:
            raise ValueError("the axes that its offsets cut up no longer have one length")
        shares = own[torch.arange(length - len(offsets) + len(own), device=own.device) % len(own)]
        return offsets if (length, *totals) == (len(offsets), int(own.sum())) else self._cut(offsets, shares, *totals)

    def at_level(self, offsets: Tensor, level: str, generator: torch.Generator) -> Tensor:
        """Offsets that get the same `generator` are cut alike."""
        count, total = len(own := self.segments(offsets)), int(own.sum())
        shares, place = (
            torch.rand(count, generator=generator) + 0.01,
            int(torch.randint(count, (), generator=generator)),
        )
        if level == "uneven":
            shares = torch.full((count,), 1e-9).index_fill(0, torch.tensor(place), 1)
        elif level == "equal":
            shares = torch.ones(count)
        elif level == "empty" and count > 1:
            shares[torch.rand(count, generator=generator) < 0.25] = shares[place] = 0
            shares[place - 1] = 1
        return self._cut(offsets, shares.to(offsets.device), total)

    def _cut(self, like: Tensor, shares: Tensor, total: int) -> Tensor:
        """A segment that has a share is not empty, if there is room for that."""
        shares = shares.double().cpu() if shares.any() else torch.ones(len(shares), dtype=torch.float64)
        least = (shares > 0).long() * (total >= shares.count_nonzero())
        ends = ((total - least.sum()) * shares.cumsum(0) / shares.sum()).round().long() + least.cumsum(0)
        borders = torch.cat([ends.new_zeros(1), ends])
        return {"starts and end": borders, "ends": ends, "counts": borders.diff()}[self.form].to(like)


@dataclass(frozen=True)
class Indices:
    into: Sequence[Span] = ()  # they stay below each of these
    roomy: Mapping[Span, int] | None = None  # where that is a guess: the other axes that they fit, with their lengths
    is_sorted: bool = False  # within each row
    starts_at_zero: bool = False  # as the starts of segments must
    points_back: bool = False  # each is below its own place in its row, as the parents in a tree are
    is_distinct: bool = False  # all of them
    are_written_to: bool = False  # they may say where a result goes
    has_distinct_rows: bool = False
    has_padding: bool = False  # its negative entries stand where nothing is read
    sentinel: int | None = None  # an entry that is to be ignored, wherever it stands
    are_positions: bool = False  # numbers to compute with, which have no bound

    @classmethod
    def guessed(cls, name: str, tensor: Tensor, shapes: Shapes, *, are_written_to: bool) -> "Indices":
        """From the example alone."""
        own, are_written_to = set(tensor.shape), are_written_to and not _NAMES_LENGTHS.match(name)
        is_permutation = tensor.dim() == 1 and torch.equal(tensor.sort().values, _places(tensor))
        if is_permutation and len(tensor) >= _FEWEST_PERMUTED and len(tensor) not in _spans(shapes, name, 2):
            return cls([(name, 0, 1)], is_distinct=True, are_written_to=True)  # of places that no argument has
        roomy = {length: spans for length, spans in _spans(shapes, name, 1).items() if length > tensor.max()}
        into = next((spans for length, spans in roomy.items() if length not in own), next(iter(roomy.values()), []))
        into = into or _spans(shapes, name, 1).get(int(tensor.max()), [])  # padding may be one past the last index
        used, steps = tensor[tensor >= 0], torch.atleast_1d(tensor).diff()
        is_distinct = len(used.unique()) == len(used)
        starts_at_zero = not torch.atleast_1d(tensor)[..., 0].any()
        in_order = tensor.shape[-1:].numel() + starts_at_zero >= _FEWEST_SORTED and bool((steps >= 0).all())
        return cls(
            into,
            {span: length for length, spans in roomy.items() for span in spans if length not in own},
            is_sorted=in_order and bool((steps != 1).any() and steps.any()),
            starts_at_zero=starts_at_zero,
            points_back=len(places := _places(tensor)) >= _FEWEST_SORTED and bool((tensor < places).all()),
            is_distinct=is_distinct
            and (are_written_to or (len(used) >= _FEWEST_PERMUTED and len(used) in list(roomy)[:1])),
            are_written_to=are_written_to,
            has_distinct_rows=tensor.dim() > 1 and tensor.shape[-1] > 1 and not _repeats_in_a_row(tensor),
        )

    def probed(self, name: str, tensor: Tensor, shapes: Shapes, takes: Callable[[Tensor], bool]) -> "Indices":
        """With the bound past which the reference raises, if it has one."""
        roomy = [(length, spans) for length, spans in _spans(shapes, name, 2).items() if length > tensor.max()]
        for changed in (with_largest_as, torch.full_like):  # the largest may stand where nothing is read
            if roomy and not takes(changed(tensor, roomy[:_MOST_BOUNDS][-1][0])):
                length, spans = next(each for each in roomy if not takes(changed(tensor, each[0])))
                if takes(changed(tensor, length - 1)):
                    is_distinct = self.is_distinct and (self.are_written_to or length == int((tensor >= 0).sum()))
                    return replace(self, into=spans, roomy=None, is_distinct=is_distinct)
        return self

    def preferring(self, tables: Collection[Span]) -> "Indices":
        """Where they fit a table, it is by chance that they fit other axes too."""
        return replace(self, into=[each for each in self.into if each in tables] or self.into)

    @property
    def is_bounded(self) -> bool:
        return self.roomy is None

    def limit(self, shapes: Shapes) -> int | None:
        shrunk = [
            span_length(each, shapes) for each, was in (self.roomy or {}).items() if span_length(each, shapes) < was
        ]
        return min([*(span_length(each, shapes) for each in self.into), *shrunk], default=None)

    def moved(self, indices: Tensor, old: int | None, new: int | None, *, is_part: bool) -> Tensor:
        """For a range, or a shape of their own, that has changed. Negative ones mean "none", and stay."""
        indices = self.filled(indices)
        if old and new and is_part and new < old:  # they may be lengths after all, so none becomes 0
            indices = torch.where(indices > 0, (indices - 1) % max(new - 1, 1) + (new > 1), indices)
        elif old and new and new != old and not is_part:
            spread = (indices.long() * new + torch.randint(new, indices.shape).to(indices.device)) // old
            most = min(new - 1, torch.iinfo(indices.dtype).max)
            indices = torch.where(indices < 0, indices, spread.clamp(max=most).to(indices.dtype))
        if self.is_broken_by(indices):
            indices = self._drawn(indices, 0, new or int(indices.max()) + 1)
        return self._in_order(indices)

    def filled(self, indices: Tensor) -> Tensor:
        """Padding may come to be read once the lengths change."""
        return (
            indices.where(indices >= 0, self._drawn(indices.abs(), 0, int(indices.max()) + 1))
            if self.has_padding
            else indices
        )

    def at_level(self, indices: Tensor, level: str, shapes: Shapes) -> Tensor:
        low, high = max(0, min(1, int(indices.min()))), int(indices.max()) + 1
        if self.is_bounded or self.are_positions:
            low, high = 0, _POSITIONS if self.are_positions else self.limit(shapes) or high
        few = indices.numel() if self.is_distinct else indices.shape[-1] if self.has_distinct_rows else 3
        ranges = {"highest": (max(low, high - few), high), "lowest": (low, min(high, low + few))}
        if high - low >= few + 2:  # a kernel that clamps or wraps an ignored one then reads a row that nothing names
            ranges["ignored"] = low + 1, high - 1
        drawn = self._drawn(indices, *ranges.get(level, (low, max(high, low + 1))))
        if level.endswith("ignored") and self.sentinel is not None:
            is_ignored = some_of(drawn.shape, 0.4 if level == "ignored" else 1, 0.35)
            return self._in_order(drawn).masked_fill(is_ignored.to(drawn.device), self.sentinel)
        return self.repeated(drawn) if level == "repeated" else self._in_order(drawn)

    def repeated(self, indices: Tensor) -> Tensor:
        """Nine in ten are the same, or are the same row."""
        rows = indices.reshape(-1, indices.shape[-1] if self.has_distinct_rows else 1)
        same = (torch.rand(len(rows), 1) < 0.9).to(rows.device)
        return self._in_order(torch.where(same, rows[rows.amin(1).argmax()], rows).view(indices.shape))

    def is_broken_by(self, indices: Tensor) -> bool:
        used = indices[indices >= 0]
        repeats = self.is_distinct and len(used.unique()) < len(used)
        return repeats or (self.has_distinct_rows and _repeats_in_a_row(indices))

    def _in_order(self, indices: Tensor) -> Tensor:
        if self.is_sorted:
            indices = indices.sort().values
            indices[..., :1] *= not self.starts_at_zero
        return indices.minimum(_places(indices) - 1) if self.points_back else indices

    def _drawn(self, like: Tensor, low: int, high: int) -> Tensor:
        room, count = max(1, min(high, torch.iinfo(like.dtype).max) - low), like.numel()
        if self.is_distinct and count <= room:
            step = room // max(count, _MOST_PERMUTED) or 1  # packed bits would have billions permuted
            drawn = (torch.randperm(room // step)[:count] * step).view(like.shape)
        elif self.has_distinct_rows and (width := like.shape[-1]) <= room:
            steps = torch.randint(1, room // width + 1, like.shape).cumsum(-1)
            drawn = ((steps + torch.randint(room, (*like.shape[:-1], 1))) % room)[..., torch.randperm(width)]
        else:
            drawn = torch.randint(room, like.shape)
        return torch.where(like < 0, like, (drawn + low).to(like))


def is_sparse_rows(indices: Tensor, segments: Tensor) -> bool:
    """Whether they rise within each segment and recur in others, as the columns of a sparse matrix do."""
    if indices.dim() != 1 or len(indices) != segments.sum() or len(indices) - len(segments) < _FEWEST_RISING:
        return False
    rows = indices.split(segments.tolist())
    return len(indices.unique()) < len(indices) and all((each.diff() > 0).all() for each in rows)


def is_in_padded_runs(indices: Tensor) -> bool:
    """Whether they are sorted runs with padding between them, which may align each run to a kernel's tiles."""
    if indices.dim() != 1 or (indices.diff() != 0).sum() * _FEWEST_SORTED > len(indices):
        return False
    used = (indices >= 0).nonzero().flatten()
    return bool((used.diff() > 1).any() and (indices[used].diff() >= 0).all())


def chance_of_no_repeat(count: int, choices: int) -> float:
    """Roughly, among so many that are drawn at random."""
    return math.exp(-count * (count - 1) / 2 / max(choices, 1))


def with_largest_as(indices: Tensor, value: int) -> Tensor:
    return indices.flatten().index_fill(0, indices.argmax()[None], value).view_as(indices)


def _places(indices: Tensor) -> Tensor:
    return torch.arange(indices.shape[-1:].numel()).to(indices)


def _repeats_in_a_row(indices: Tensor) -> bool:
    ordered = indices.sort().values
    return bool(((ordered.diff() == 0) & (ordered[..., 1:] >= 0)).any())
