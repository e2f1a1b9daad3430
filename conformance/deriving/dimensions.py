"""Which axes of an example's tensors are one dimension, found from their lengths and from what the reference takes."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from itertools import combinations, product

from torch import Tensor

from conformance.deriving.integers import is_offsets

Axis = tuple[str, int]
_MOST_TO_SPLIT = 8  # axes of one length


@dataclass
class Dimension:
    length: int
    axes: dict[Axis, int]  # each is so many times as long


# Whether the reference runs when that dimension alone is longer and, if that is asked for, also when it is shorter.
Accepts = Callable[[Dimension, bool], bool]


def find_dimensions(tensors: Mapping[str, Tensor], fixed: Collection[str], accepts: Accepts) -> dict[str, Dimension]:
    by_length, locked = _axes_by_length(tensors), locked_lengths(tensors, fixed)
    found, refused = list[Dimension](), list[Dimension]()
    for length, axes in by_length.items():
        if length > 1 and length not in locked:
            parts = _split(length, axes, accepts)
            found += parts
            refused += [] if parts else [Dimension(length, dict.fromkeys(axes, 1))]
    if (batch := _batch_of_one(tensors, by_length[1], fixed)) and accepts(batch, False):
        found.append(batch)
    # Such as a width and the half of it that a rotary table has.
    for short, long in combinations(sorted(refused, key=lambda each: each.length), 2):
        joined = Dimension(short.length, short.axes | dict.fromkeys(long.axes, long.length // short.length))
        unused = not any(each.axes.keys() & joined.axes.keys() for each in found)
        if long.length % short.length == 0 and unused and accepts(joined, False):
            found.append(joined)
    found.sort(key=lambda dimension: _first_axis(dimension, tensors)[0])
    return {_name(dimension, tensors): dimension for dimension in found}


def _batch_of_one(tensors: Mapping[str, Tensor], axes: Collection[Axis], fixed: Collection[str]) -> Dimension | None:
    """A length of 1 may be meant for broadcasting, unless it leads the first tensor and only others of its rank."""
    first, lengths = next(iter(tensors), ""), {length for tensor in tensors.values() for length in tensor.shape}
    if (first, 0) not in axes or any(is_offsets(each, lengths) for each in tensors.values()):
        return None
    owners = [name for name, dim in axes if dim == 0]
    alike = (tensors[name].dim() == tensors[first].dim() > 1 and 1 not in tensors[name].shape[1:] for name in owners)
    return Dimension(1, {(name, 0): 1 for name in owners}) if all(alike) and not set(owners) & set(fixed) else None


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
        leading_zero = is_offsets(tensor, lengths) and not tensor[0]  # so they are one more than their segments
        for dim, length in enumerate(tensor.shape):
            by_length[length - leading_zero].append((name, dim))
    return by_length


def locked_lengths(tensors: Mapping[str, Tensor], fixed: Collection[str]) -> set[int]:
    """A table's rows can be repeated, but its columns often mirror each other."""
    held = [tensors[name] for name in fixed if name in tensors]
    lengths = {length for tensor in tensors.values() for length in tensor.shape}
    locked = {each.shape[-1] for each in held if each.dim() > 1}
    for offsets in (each for each in held if is_offsets(each, lengths)):
        locked |= {len(offsets), len(offsets) - 1, int(offsets[-1])}
    return locked


def _split(length: int, axes: list[Axis], accepts: Accepts) -> list[Dimension]:
    """Axes of one length change together, unless a tensor has that length twice and the reference lets them part."""
    whole = Dimension(length, dict.fromkeys(axes, 1))
    if len({name for name, _ in axes}) == len(axes) or len(axes) > _MOST_TO_SPLIT:
        return [whole] if accepts(whole, False) else []
    parts: list[Dimension] = []
    # A reference that loops over one tensor takes another that is longer, though the two belong together.
    for also_shorter, count in product((True, False), range(1, len(axes) + 1)):
        for chosen in combinations(axes, count):
            part = Dimension(length, dict.fromkeys(chosen, 1))
            if not any(each.axes.keys() & part.axes.keys() for each in parts) and accepts(part, also_shorter):
                parts.append(part)
    return parts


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
