"""Which axes of an example's tensors are one dimension, found from their lengths and from what the reference takes."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, combinations, permutations, product

from torch import Tensor

from conformance.deriving.integers import is_index, is_offsets

Axis = tuple[str, int]
_MOST_TO_SPLIT = 8  # axes of one length
_MOST_TO_JOIN = 6  # lengths
_LEAST_UNIT = 4
_NO_DIVISOR = 11
_LEAST_TO_HALVE = 8
LEAST_BLOCK = 16  # of elements that share a scale


@dataclass
class Dimension:
    length: int
    axes: dict[Axis, int]  # each is so many times as long
    is_looked_up: bool = False  # it counts the rows of tables, and has another's length by chance


# The shapes of the results when that dimension alone has that length. None if the reference raises.
Takes = Callable[[Dimension, int], Sequence[Sequence[int]] | None]
Start = Callable[[Dimension], int]  # its length in the part of the example that is tried


class Finder:
    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        fixed: Collection[str],
        written: Collection[str],
        takes: Takes,
        start: Start,
        *,
        is_wary: bool,
    ) -> None:
        """Unless it `is_wary`, the kernel is known to take whatever the reference takes."""
        self._tensors, self._fixed, self._takes, self._start = tensors, fixed, takes, start
        self._queries = {next(iter(tensors), "")} - {*written}
        self._by_length, self._is_wary = _axes_by_length(tensors), is_wary

    def dimensions(self) -> dict[str, Dimension]:
        found, refused, locked = list[Dimension](), list[Dimension](), locked_lengths(self._tensors, self._fixed)
        for length, axes in self._by_length.items():
            if length > 1 and length not in locked:
                found += (parts := self._split(length, axes))
                left = [axis for axis in axes if not any(axis in each.axes for each in parts)]
                refused += [Dimension(length, dict.fromkeys(left, 1))] * bool(left)
        for one, other in permutations([*found, *refused], 2):
            if one in found and (both := self._in_step(one, other)):
                found = [*(each for each in found if each not in (one, other)), both]
        for each in (*_joined(refused), *self._of_length_one()):
            if all(self._go_together(each, other) for other in found) and self._grows(each):
                found.append(each)
        for each in refused:  # such as a width that outgrows its scales, of which the reference takes any surplus
            for other, both in self._in_blocks(each, found):
                if not any(each.axes.keys() & it.axes.keys() for it in found) and self._grows(both):
                    found = [*(it for it in found if it is not other), both]
        for each in refused:  # such as positions that a table bounds; indices into it would have to follow
            is_alone = not any(each.axes.keys() & other.axes.keys() for other in found)
            if is_alone and all(t.is_floating_point() for t in self._tensors.values()) and self._shrinks(each):
                found.append(each)
        found.sort(key=lambda dimension: _first_axis(dimension, self._tensors)[0])
        named: dict[str, Dimension] = {}
        for each in found:
            own = Dimension(each.length, {axis: 1 for axis, factor in each.axes.items() if factor == 1} or each.axes)
            is_shared = sum(bool(each.axes.keys() & other.axes.keys()) for other in found) > 1
            named[_name(own if is_shared else each, self._tensors)] = each
        return named

    def parting(self, dimension: Dimension) -> Iterator[tuple[tuple[Axis, ...], Sequence[float]]]:
        """Its axes that the reference also lets change alone, with the factors by which that seems to be meant."""
        length, first = dimension.length, next(iter(dimension.axes))
        floats = ((self._tensors[name], dim) for name, dim in dimension.axes if self._tensors[name].is_floating_point())
        if any(tensor.shape[dim] == length + 1 for tensor, dim in floats):  # they are in step
            return
        widths: dict[object, list[Axis]] = defaultdict(list)  # by shape, as a table of cosines goes with that of sines
        for axis in dimension.axes if length > 1 and len({owner for owner, _ in dimension.axes}) > 1 else ():
            tensor, alone = self._tensors[axis[0]], Dimension(length, {axis: 1})
            is_a_later_width = axis[1] == tensor.dim() - 1 and axis != first
            if self._may_be_a_twin(axis) and sum(t.shape == tensor.shape for t in [*self._tensors.values()][1:]) > 1:
                continue
            if tensor.is_floating_point() and self._takes(alone, 2 * length):
                if is_a_later_width and self._takes(alone, length // 2):  # as that of attention's values
                    yield (axis,), (2, 0.5, 3)
                else:  # only multiples, as of grouped heads
                    yield (axis,), () if self._takes(alone, length + 1) else (2, 3, 7)
            elif tensor.is_floating_point() and is_a_later_width and dimension.axes[axis] == 1 and tensor.dim() > 1:
                widths[tensor.shape].append(axis)
            elif tensor.is_floating_point() and axis == first and self._takes(alone, length // 2):
                yield (axis,), ()  # as the queries may be fewer than the keys
        widths.pop(self._tensors[first[0]].shape, None)
        for axes in widths.values() if length >= _LEAST_TO_HALVE else ():
            # It applies to a part of the first tensor, as a partial rotation does.
            part = self._takes(Dimension(length, dict.fromkeys(axes, 1)), length // 2)
            if part and part == self._takes(dimension, length):
                yield (*axes,), (0.5, 0.25)

    def _in_blocks(self, width: Dimension, found: Sequence[Dimension]) -> Iterator[tuple[Dimension, Dimension]]:
        """Each dimension that may count its blocks, with the two as one. The last block may be short."""
        counts = [each for each in found if 1 < each.length < width.length]
        if width.length >= LEAST_BLOCK and width.length.bit_count() == 1:
            lone = (axis for axis in self._by_length.get(1, ()) if not any(axis in each.axes for each in found))
            counts += [Dimension(1, {axis: 1}) for axis in lone if axis[0] not in self._fixed]
        for each in counts:
            even, rest = divmod(width.length, each.length)
            power = 2 ** (even - (not rest)).bit_length()
            is_ragged = power >= LEAST_BLOCK and math.ceil(width.length / power) == each.length
            for block in dict.fromkeys([power] * is_ragged + [even] * (not rest)):
                yield each, Dimension(each.length, each.axes | dict.fromkeys(width.axes, block))

    def _in_step(self, state: Dimension, taps: Dimension) -> Dimension | None:
        """The two as one, if the result keeps its shape only then, as with a filter and a state one shorter than it."""
        both = Dimension(state.length, state.axes | taps.axes)
        if taps.length != state.length + 1 or {name for name, _ in state.axes} & {name for name, _ in taps.axes}:
            return None
        start = self._start(both)
        tried = (both, start), (both, start + 8), (state, start + 8)
        same, together, alone = ((self._takes(*each) or [])[:1] for each in tried)
        return both if same and same == together != alone else None

    def _go_together(self, one: Dimension, other: Dimension) -> bool:
        """They share no axis, unless that is their product, as that of heads and their width is."""
        shared = [(axis, self._tensors[axis[0]].shape[axis[1]]) for axis in one.axes.keys() & other.axes.keys()]
        return all(
            length == one.axes[axis] * one.length == other.axes[axis] * other.length
            and length % (one.length * other.length) == 0
            and min(one.axes[axis], other.axes[axis]) > 1
            for axis, length in shared
        )

    def _grows(self, dimension: Dimension) -> bool:
        """A longer one keeps every index valid."""
        start = self._start(dimension)
        return any(self._takes(dimension, each) for each in sorted({start + 8, 2 * start} - {dimension.length}))

    def _shrinks(self, dimension: Dimension) -> bool:
        start = self._start(dimension)
        return start > _LEAST_UNIT and all(self._takes(dimension, each) for each in (start - 1, start // 2))

    def _split(self, length: int, axes: list[Axis]) -> list[Dimension]:
        """Axes of one length change together, unless a tensor has it twice and the reference lets them part."""
        alike: dict[object, list[Axis]] = defaultdict(list)
        for name, dim in axes:  # where there are many, tensors of one shape keep one shape
            keeps_its_shape = len(axes) > _MOST_TO_SPLIT or (self._is_wary and self._may_be_a_twin((name, dim)))
            alike[self._tensors[name].shape if keeps_its_shape else name, dim].append((name, dim))
        whole = Dimension(length, dict.fromkeys(axes, 1))
        if len(rows := self._looked_up(whole)) == len(axes):  # one index picks a row of each
            return [replace(whole, is_looked_up=True)] * self._grows(whole)
        if tables := self._tables_in(whole, rows):
            return [*self._split(length, [axis for axis in axes if axis not in tables.axes]), tables]
        if len({name for name, _ in axes}) == len(axes) or len(alike) > _MOST_TO_SPLIT:
            return self._equal_by_chance(whole) or [whole] * self._grows(whole)
        parts: list[Dimension] = []
        for must_be_free, count in product(dict.fromkeys([self._is_wary, False]), range(1, len(alike) + 1)):
            for chosen in combinations(alike.values(), count):
                part = Dimension(length, dict.fromkeys(chain(*chosen), 1))
                is_new = not any(each.axes.keys() & part.axes.keys() for each in parts)
                if is_new and self._grows(part) and (not must_be_free or self._is_free(part)):
                    parts.append(part)
        return parts

    def _may_be_a_twin(self, axis: Axis) -> bool:
        """Keys and values of one shape keep one. Their widths may differ, and so may the queries."""
        name, dim = axis
        return name not in self._queries and dim + 1 < self._tensors[name].dim() > 2

    def _looked_up(self, whole: Dimension) -> list[Axis]:
        """Those of its axes that are rows which indices pick."""
        length, start = whole.length, self._start(whole)
        indices = {name: each for name, each in self._tensors.items() if is_index(each) and each.max() < length}
        is_permuted = any(name in indices and len(indices[name].unique()) == length for name, _ in whole.axes)
        if not indices or is_permuted or len(whole.axes) < 2 or not (same := self._takes(whole, start)):
            return []
        return [
            axis
            for axis in whole.axes
            if axis[1] == 0
            and self._tensors[axis[0]].is_floating_point()
            and self._takes(Dimension(length, {axis: 1}), 2 * start) == same
        ]

    def _tables_in(self, whole: Dimension, rows: Collection[Axis]) -> Dimension | None:
        """Those `rows`, if its other axes can do without them."""
        length, start = whole.length, self._start(whole)
        rest = Dimension(length, {axis: 1 for axis in whole.axes if axis not in rows})
        if not (rows and (longer := self._takes(rest, 2 * start))):
            return None
        is_zipped = longer == self._takes(whole, start) and any(axis[1] == 0 for axis in rest.axes)
        return None if is_zipped else Dimension(length, dict.fromkeys(rows, 1), is_looked_up=True)

    def _equal_by_chance(self, whole: Dimension) -> list[Dimension]:
        """It in two parts, as where a batch is as long as the heads are many, or a page table as a page."""
        leading = [(name, dim) for name, dim in whole.axes if not dim]
        of_indices = [(name, dim) for name, dim in whole.axes if dim and is_index(self._tensors[name])]
        first_alone = leading[:1] if leading[1:] else []
        for axes in (each for each in (leading, of_indices, first_alone) if each and self._is_wary):
            part = Dimension(whole.length, dict.fromkeys(axes, 1))
            rest = Dimension(whole.length, {axis: 1 for axis in whole.axes if axis not in axes})
            own, others = ([sorted(self._tensors[name].shape) for name, _ in each.axes] for each in (part, rest))
            is_transposed = any(each in others for each in own)
            # Neither a table nor its pages may shrink, while the lengths beside them stay.
            is_paged = axes is of_indices and any(is_index(t) and t.dim() == 1 for t in self._tensors.values())
            if rest.axes and not is_transposed and self._grows(part) and (is_paged or self._is_free(part)):
                return [part, *[rest] * (self._grows(rest) and (is_paged or self._is_free(rest)))]
        return []

    def _is_free(self, part: Dimension) -> bool:
        """A reference that loops over one tensor, or zips several, takes a longer one, though they belong together."""
        start = self._start(part)
        shorter, same, longer = (self._takes(part, each) for each in (start // 2, start, 2 * start))
        is_cut_off = shorter != same and longer == same
        return shorter is not None and not is_cut_off

    def _of_length_one(self) -> Iterator[Dimension]:
        """Such an axis may be meant for broadcasting or for one step alone, unless it is a batch or counts groups."""
        axes = [axis for axis in self._by_length.get(1, ()) if axis[0] not in self._fixed]
        yield from filter(None, [_batch_of_one(self._tensors, axes)])
        divisors = [each for each in (2, 3, 4, 8) if each not in self._by_length]
        for dim in dict.fromkeys(dim for _, dim in axes):
            groups = Dimension(1, {axis: 1 for axis in axes if axis[1] == dim})
            if any(self._takes(groups, each) for each in divisors) and not self._takes(groups, _NO_DIVISOR):
                yield groups


def _joined(refused: Sequence[Dimension]) -> Iterator[Dimension]:
    """Such as a width, the half of it that is packed and the scales of its blocks, or a state one shorter than it."""
    refused = sorted(refused, key=lambda each: each.length)[:_MOST_TO_JOIN]
    for count in range(2, 5):
        for parts in combinations(refused, count):
            unit = math.gcd(*(each.length for each in parts))
            if unit == parts[0].length or unit >= _LEAST_UNIT:
                yield Dimension(unit, {axis: each.length // unit for each in parts for axis in each.axes})
            if count == 2:
                yield Dimension(parts[0].length, parts[0].axes | parts[1].axes)


def _batch_of_one(tensors: Mapping[str, Tensor], axes: Collection[Axis]) -> Dimension | None:
    """It leads the first tensor, and only others of the same rank."""
    first, lengths = next(iter(tensors), ""), {length for tensor in tensors.values() for length in tensor.shape}
    if (first, 0) not in axes or any(is_offsets(*each, lengths) for each in tensors.items()):
        return None
    owners = [name for name, each in tensors.items() if each.shape[:1] == (1,)]
    alike = (tensors[name].dim() == tensors[first].dim() > 1 and 1 not in tensors[name].shape[1:] for name in owners)
    return (
        Dimension(1, {(name, 0): 1 for name in owners})
        if all(alike) and all((name, 0) in axes for name in owners)
        else None
    )


def leading_dimensions(tensors: Mapping[str, Tensor], fixed: Collection[str]) -> list[tuple[str, Dimension]]:
    """Those that might be cut short: the axes of one length, unless it is only ever the width of a matrix.

    Two with one name are alternatives.
    """
    found, locked = list[Dimension](), locked_lengths(tensors, fixed)
    for length, axes in _axes_by_length(tensors).items():
        leading = [(name, dim) for name, dim in axes if dim < tensors[name].dim() - 1]
        if length not in locked and (leading or all(tensors[name].dim() == 1 for name, _ in axes)):
            # A tensor that has the length twice is cut by its rows alone.
            firsts = [each for each in axes if each[1] == 0] or leading[:1]
            choices = [axes] if len({name for name, _ in axes}) == len(axes) else [firsts, firsts[:1]]
            found += [Dimension(length, dict.fromkeys(each, 1)) for each in choices]
    return [(_name(each, tensors), each) for each in found]


def _axes_by_length(tensors: Mapping[str, Tensor]) -> dict[int, list[Axis]]:
    by_length: dict[int, list[Axis]] = defaultdict(list)
    lengths = {length for tensor in tensors.values() for length in tensor.shape}
    for name, tensor in tensors.items():
        leading_zero = is_offsets(name, tensor, lengths) and not tensor[0]  # so they are one more than their segments
        for dim, length in enumerate(tensor.shape):
            by_length[length - leading_zero].append((name, dim))
    return by_length


def locked_lengths(tensors: Mapping[str, Tensor], fixed: Collection[str]) -> set[int]:
    """A table's rows can be repeated, but its columns often mirror each other."""
    tables = {name: tensors[name] for name in fixed if name in tensors}
    lengths = {length for tensor in tensors.values() for length in tensor.shape}
    locked = {each.shape[-1] for each in tables.values() if each.dim() > 1}
    for offsets in (each for name, each in tables.items() if is_offsets(name, each, lengths)):
        locked |= {len(offsets), len(offsets) - 1, int(offsets[-1])}
    return locked


def _first_axis(dimension: Dimension, tensors: Mapping[str, Tensor]) -> tuple[int, Axis, bool]:
    """Its number among all axes, itself, and whether it belongs to the first tensor that has any."""
    order = [(name, dim) for name, tensor in tensors.items() for dim in range(tensor.dim())]
    number = min(map(order.index, dimension.axes))
    return number, order[number], order[number][0] == order[0][0]


def _name(dimension: Dimension, tensors: Mapping[str, Tensor]) -> str:
    _, (owner, dim), is_of_the_first = _first_axis(dimension, tensors)
    if not is_of_the_first:
        return f"{''.join(filter(str.isalnum, owner))}_dim{dim}"
    return "width" if dim == tensors[owner].dim() - 1 else f"dim{dim}" if dim else "rows"
