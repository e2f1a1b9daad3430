"""Which indices are right where values are tied: any of the tied ones, but no other, and none twice.

The truth follows each index from the operator that chose it to the result that holds it. A kernel's index in that
place is then looked up among the values that the operator chose from.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from conformance.oracle.operators import Traits
from conformance.torch_compat import argument_named, storage_id, tree_map_only

_COPYING = ("_to_copy", "clone", "flip", "repeat", "roll", "cat", "stack")
_SHIFTING = ("add", "sub")  # by a number


@dataclass(frozen=True)
class Selection:
    """One call of an operator that gives indices. Its values lie in rows, and each index picks from one row."""

    shape: torch.Size  # of the values
    dims: tuple[int, ...]  # of the values, along which a row runs
    row: Tensor  # of each index, flat
    index: Tensor
    window: tuple[Tensor, Tensor] | None  # the first and the last index that each may be, if not the whole row
    is_distinct: bool
    decider: int  # the number of the one that has its values

    def in_rows(self, values: Tensor) -> Tensor:
        ends = tuple(range(-len(self.dims), 0))
        return values.movedim(self.dims, ends).reshape(-1, self.length)

    @property
    def length(self) -> int:
        return math.prod(self.shape[dim] for dim in self.dims)


@dataclass(frozen=True)
class Picks:
    """The elements of a result that come from one selection."""

    selection: Selection
    at: Tensor  # in the flat result
    number: Tensor  # in the selection's flat indices
    values: Tensor  # in rows
    reach: Tensor  # how far rounding may move each
    is_upset: Tensor  # by row: an earlier near tie may change its values altogether

    def judge(self, change: Tensor) -> tuple[Tensor, Tensor]:
        """From the kernel's indices less the truth's: which the operator can give at all, and which are tied."""
        selection, row, true = self.selection, self.selection.row[self.number], self.selection.index[self.number]
        index = true + change
        possible = (index >= 0) & (index < selection.length)
        if selection.window:
            lengths = [selection.shape[dim] for dim in selection.dims]
            ends = (each[self.number] for each in selection.window)
            for first, last, own in zip(
                *(torch.unravel_index(each % selection.length, lengths) for each in (*ends, index)), strict=True
            ):
                possible &= (first <= own) & (own <= last)
        if selection.is_distinct:
            taken = torch.full_like(selection.index, -1).index_put_(
                (self.number,), (row * selection.length + index).where(possible, -1)
            )
            _, inverse, counts = taken.unique(return_inverse=True, return_counts=True)
            possible &= counts[inverse[self.number]] == 1
        own, best = (row, index.where(possible, true)), (row, true)
        apart = (self.values[own] - self.values[best]).abs() > self.reach[own] + self.reach[best]
        return possible, ~apart | self.is_upset[row]


@dataclass(frozen=True)
class Ties:
    """What is known of a result that holds indices, or numbers that were worked out from them."""

    picks: Sequence[Picks]
    # For the elements that could not be followed:
    least: int
    most: int
    has_distinct_rows: bool

    def judge(self, got: Tensor, truth: Tensor, touched: Tensor) -> tuple[Tensor, Tensor, bool]:
        """Flat: which elements are possible, and which are right. Then whether the draws may have missed a tie.

        `touched` marks those that changed in some draw.
        """
        possible, tied = (got >= self.least) & (got <= self.most), touched.flatten().clone()
        if self.has_distinct_rows:
            possible &= ~_repeats(got)
        possible, change = possible.flatten(), (got - truth).flatten()
        for each in self.picks:
            possible[each.at], tied[each.at] = each.judge(change[each.at])
        is_followed = sum(len(each.at) for each in self.picks) == got.numel()
        return possible, possible & tied, not is_followed or any(each.is_upset.any() for each in self.picks)

    @property
    def nbytes(self) -> int:
        return sum(3 * each.values.nbytes + 4 * each.at.nbytes for each in self.picks)


class Selections:
    """Beside the memory of each tensor that holds indices, it keeps their numbers, or -1. Views need no more."""

    def __init__(self) -> None:
        self._made: list[Selection] = []
        self._numbers: dict[int, tuple[Tensor, Tensor]] = {}  # by storage, which the first keeps alive

    def note_selection(
        self, operator: Any, traits: Traits, args: list[Any], kwargs: dict[str, Any], result: Any, decider: int
    ) -> None:
        values, indices = args[0], result[1] if isinstance(result, tuple) else result
        if indices.is_floating_point() or not (values.dim() and indices.numel()):
            return
        if "pool" in traits.name:
            dims = tuple(range(values.dim()))[-3 if "3d" in traits.name else -2 :]
        elif (dim := argument_named(operator, "dim", args, kwargs)) is None:
            dims = tuple(range(values.dim()))
        else:
            dims = (dim % values.dim(),)
        rows = [1 if dim in dims else length for dim, length in enumerate(values.shape)]
        row = torch.arange(math.prod(rows), device=values.device).view(rows)
        row = row.expand_as(indices) if indices.dim() == values.dim() else row
        window = None
        if "pool" in traits.name or traits.name.startswith("cum"):
            ramp = torch.arange(values.numel(), dtype=torch.float64, device=values.device).view(values.shape)
            ends = torch.stack([operator(each, *args[1:], **kwargs)[1].flatten() for each in (ramp, -ramp)])
            window = ends.amin(0), ends.amax(0)
        first = sum(len(each.index) for each in self._made)
        self._numbers_of(indices).copy_(
            torch.arange(first, first + indices.numel(), device=values.device).view(indices.shape)
        )
        is_distinct = traits.name in ("sort", "topk")
        self._made.append(
            Selection(values.shape, dims, row.flatten(), indices.flatten().clone(), window, is_distinct, decider)
        )

    def follow(self, operator: Any, traits: Traits, args: list[Any], kwargs: dict[str, Any], result: Any) -> None:
        """Through an operator on integers."""
        if not self._made or traits.is_view or traits.changes_shape or not isinstance(result, Tensor):
            return
        if result.is_floating_point() or result.is_complex() or result.dtype == torch.bool:
            return
        if traits.name == "copy":
            self._numbers_of(result).copy_(self._numbers_of(args[1]))
        elif traits.name == "_to_copy" or (traits.name in _SHIFTING and isinstance(args[1], int)):
            self._numbers_of(result).copy_(self._numbers_of(args[0]).clone())
        elif traits.name in _COPYING and "out" not in kwargs:
            self._numbers_of(result).copy_(operator(*tree_map_only(Tensor, self._numbers_of, args), **kwargs))
        elif traits.written:
            self._numbers_of(result).fill_(-1)

    def ties_in(self, result: Tensor, deciders: Sequence[Any], drawn: Iterable[Tensor]) -> Ties | None:
        """`drawn` has the result as it came out when the near ties went otherwise."""
        if not self._made or result.is_floating_point() or result.dtype == torch.bool or not result.numel():
            return None
        numbers, picks, first = self._numbers_of(result).flatten().to(self._made[0].index.device), [], 0
        for selection in self._made:
            at = ((numbers >= first) & (numbers < first + len(selection.index))).nonzero().flatten()
            if len(at):
                decider = deciders[selection.decider]
                values, reach, upset = map(
                    selection.in_rows, (decider.truth, decider.reach(even_if_exact=True), decider.upset)
                )
                picks.append(Picks(selection, at, numbers[at] - first, values, reach, upset.any(1)))
            first += len(selection.index)
        if not picks and result.itemsize < 4:  # such as quantised values
            return None
        seen, longest = (
            [each.long() for each in (result, *drawn) if each.numel()],
            max(each.length for each in self._made),
        )
        least, most = min(0, *(int(each.min()) for each in seen)), max(int(each.max()) for each in seen)
        counts = {len(each.index) * each.length // each.shape.numel() for each in self._made if each.is_distinct}
        is_distinct = (
            bool(result.dim()) and result.shape[-1] in counts and not any(_repeats(each).any() for each in seen)
        )
        return Ties(picks, least, longest - 1 if most < longest else most + longest, is_distinct)

    def _numbers_of(self, tensor: Tensor) -> Tensor:
        if storage_id(tensor) not in self._numbers:
            length = tensor.untyped_storage().nbytes() // tensor.itemsize
            self._numbers[storage_id(tensor)] = tensor, torch.full((length,), -1, device=tensor.device)
        holder, numbers = self._numbers[storage_id(tensor)]
        if holder.itemsize != tensor.itemsize:  # a view of its bits
            return torch.full(tensor.shape, -1, device=tensor.device)
        return numbers.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _repeats(values: Tensor) -> Tensor:
    """Where an element has an equal one in its row."""
    ordered, order = values.sort()
    same = ordered[..., 1:] == ordered[..., :-1]
    marked = torch.nn.functional.pad(same, (1, 0)) | torch.nn.functional.pad(same, (0, 1))
    return torch.empty_like(marked).scatter_(-1, order, marked)
