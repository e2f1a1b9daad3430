"""What two tensors of integers keep to between them."""

import itertools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from conformance.deriving.integers import NAMES_COUNTS, Shapes, Span, span_length

Tensors = Mapping[str, Tensor]
_NAMES_STARTS = re.compile("start|begin|_loc", re.IGNORECASE)
_NAMES_ORDERED = re.compile("len|start|begin|end", re.IGNORECASE)


@dataclass(frozen=True)
class Order:
    """One stays below the other, as a prefix does below the whole length, or a start below its end."""

    names: tuple[str, str]

    @classmethod
    def among(cls, whole: Tensors, may_fall: Collection[str]) -> Iterator["Order"]:
        for low, high in itertools.permutations(filter(_NAMES_ORDERED.search, whole), 2):
            if low in may_fall and whole[low].dim() == 1 and is_within(whole[low], whole[high]):
                yield cls((low, high))

    def restored(self, drawn: Tensors, example: Tensors) -> Tensors:
        low, high = self.names
        if drawn[low].shape != drawn[high].shape:
            return {}
        gap, least = int(is_within(example[low] + 1, example[high])), min(1, int(example[low].min()))
        return {low: drawn[low].minimum((drawn[high] - gap).clamp(min=least).to(drawn[low]))}


@dataclass(frozen=True)
class Extents:
    """Where each sequence starts in a buffer, and its length. They stay apart, and within the buffer."""

    names: tuple[str, str]
    buffers: Sequence[Span]  # the axes that may be the one

    @classmethod
    def among(cls, whole: Tensors, shapes: Shapes) -> Iterator["Extents"]:
        vectors = {name: each for name, each in whole.items() if each.dim() == 1 and each.min() >= 0}
        longest_first = sorted(filter(NAMES_COUNTS.search, vectors), key=lambda name: -int(vectors[name].sum()))
        rows = [(name, dim, dim + 1) for name in shapes.keys() - whole.keys() for dim in range(len(shapes[name]) - 1)]
        for starts in filter(_NAMES_STARTS.search, vectors):
            for lengths in (name for name in longest_first if name != starts and shapes[name] == shapes[starts]):
                ends = vectors[starts].cpu() + vectors[lengths].cpu()
                filled = [each for each in rows if span_length(each, shapes) == ends[-1]]
                buffers = filled or [each for each in rows if span_length(each, shapes) > ends[-1]]
                if buffers and len(ends) > 1 and (ends[:-1] <= vectors[starts][1:].cpu()).all():
                    yield cls((starts, lengths), buffers)
                    break

    def restored(self, drawn: Tensors, example: Tensors) -> Tensors:
        of_starts, of_lengths = self.names
        room = min(drawn[name].shape[dim] for name, dim, _ in self.buffers)
        lengths, count = drawn[of_lengths].long(), len(drawn[of_lengths])
        if room < count:
            raise ValueError(f"there is no room for the sequences in {of_lengths}")
        if lengths.sum() > room:
            lengths = 1 + lengths * (room - count) // lengths.sum()
        has_gaps = example[of_starts][-1] > example[of_lengths][:-1].sum()
        gap = (room - int(lengths.sum())) // count if has_gaps else 0
        starts = (lengths + gap).cumsum(0) - lengths - gap
        return {of_starts: starts.to(drawn[of_starts]), of_lengths: lengths.to(drawn[of_lengths])}


def lost_orders(example: Tensors, drawn: Tensors) -> Iterator[str]:
    """Of segments, which cannot be cut down one by one. Those of queries may never exceed those of keys."""
    for one, other in itertools.permutations(example, 2):
        if is_within(example[one], example[other]) and not is_within(drawn[one], drawn[other]):
            yield f"the lengths in {one} would exceed those in {other}"


def is_within(lengths: Tensor, others: Tensor) -> bool:
    return lengths.shape == others.shape and bool((lengths <= others.to(lengths.device)).all())
