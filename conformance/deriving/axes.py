"""What an example's axes stand for, and so which of them may change, and how far."""

from collections.abc import Collection, Mapping

from conformance.deriving.arguments import whole_numbers
from conformance.deriving.dimensions import Axis, Dimension
from conformance.deriving.integers import is_index
from conformance.deriving.operands import Operands
from conformance.spec.size_rule import LENGTHS
from conformance.spec.space import LONGEST

_LONGEST_FILTER = 8
_LONGEST_NARROW = LENGTHS["odd"][0]
_LONGEST_CONVOLVED = 129  # kernels loop over the taps of a filter


def counts_rows(operands: Operands, dimension: Dimension) -> bool:
    name, first = next(iter(operands.resizable.items()))
    return any(owner == name and dim < first.dim() - 1 for owner, dim in dimension.axes)


def is_safe_to_resize(operands: Operands, dimension: Dimension) -> bool:
    lengths = {operands.shapes[name][dim] for name, dim in dimension.axes}
    if any(name in operands.unvaried for name, _ in dimension.axes) or lengths & operands.unvaried_bounds:
        return False
    for name in (name for name, each in operands.patterns.items() if each.is_square):
        if len({(name, operands.given[name].dim() - back) in dimension.axes for back in (1, 2)}) > 1:
            return False
    return not lengths & operands.unchecked or (counts_rows(operands, dimension) and len(dimension.axes) == 1)


def declared_leading_sizes(operands: Operands) -> dict[str, int]:
    """Those that are not just the width of its matrices."""
    leading = {
        length
        for each in operands.resizable.values()
        for length in each.shape[: max(1, each.dim() - 1)]
        if each.dim() > 1
    }
    widths = {each.shape[-1] for each in operands.resizable.values() if each.dim() > 1}
    return {
        name: length for name, length in operands.declared_sizes.items() if length in leading or length not in widths
    }


def mask_sizes(operands: Operands) -> list[str]:
    """The sizes along which a mask can fill whole blocks."""
    return _widths_of(operands, [*operands.masks, *operands.free[: operands.fills_scores]])


def allowed_lengths(operands: Operands, sizes: Collection[str]) -> dict[str, range]:
    longest = _narrow_sizes(operands)
    return {size: range(1 + (size in operands.never_one), longest.get(size, LONGEST) + 1) for size in sizes}


def _narrow_sizes(operands: Operands) -> dict[str, int]:
    """The most for those that are never long in a model: the width of a head, a filter or a short list."""
    if not (floats := {n: t for n, t in operands.resizable.items() if t.is_floating_point() and t.dim()}):
        return {}
    (name, first), *others = floats.items()
    short = [n for n, t in others if t.dim() > 1 and 4 * t.shape[-1] <= min(_LONGEST_FILTER * 4, max(first.shape))]
    short += [n for n, each in operands.indices.items() if each.has_distinct_rows and not each.is_distinct]
    has_keys = any(t.dim() == first.dim() and (len(t), t.shape[-1]) == (len(first), first.shape[-1]) for _, t in others)
    heads = [name] * (first.dim() >= 4 and bool(operands.products) and (has_keys or not operands.weights))
    of_the_first = {size for size, each in operands.dimensions.items() if any(it == name for it, _ in each.axes)}
    filters = {*_widths_of(operands, short)} - of_the_first if operands.dimensions else ()
    of_a_filter = _LONGEST_CONVOLVED if "convolution" in operands.products else _LONGEST_NARROW
    return dict.fromkeys(_widths_of(operands, heads), _LONGEST_NARROW) | dict.fromkeys(filters, of_a_filter)


def _widths_of(operands: Operands, names: Collection[str]) -> list[str]:
    last = {(name, operands.given[name].dim() - 1) for name in names}
    found = [size for size, each in operands.dimensions.items() if last & each.axes.keys()]
    for size, longer in operands.doubled.items() if names else ():
        found += [size] * any(longer.tensors[name].shape[-1:] != operands.given[name].shape[-1:] for name in names)
    return found


def index_sizes(operands: Operands) -> list[str] | None:
    """The sizes of the tensors of indices that may repeat, if there are such tensors."""
    names = [n for n, it in operands.indices.items() if is_index(operands.given[n]) and not it.is_distinct]
    found = [size for size, each in operands.dimensions.items() if any(name in names for name, _ in each.axes)]
    return found if names else None


def still_axes(operands: Operands, sizes: Mapping[str, int]) -> dict[int, list[Axis]]:
    """By their length, those that follow no size."""
    doubled = [{name: t.shape for name, t in each.tensors.items()} for each in operands.doubled.values()]
    moving = {axis for each in operands.dimensions.values() for axis in each.axes}
    found: dict[int, list[Axis]] = {}
    for name, tensor in operands.resizable.items():
        for dim, length in enumerate(tensor.shape):
            if (name, dim) not in moving and all(
                each.get(name, tensor.shape)[dim:][:1] == (length,) for each in doubled
            ):
                found.setdefault(length, []).append((name, dim))
    return found


def batched(operands: Operands) -> list[str]:
    """None where a whole number among the arguments may follow their length, or the rows belong together."""
    tensors = {name: each for name, each in operands.resizable.items() if each.dim()}
    rows = len(next(iter(tensors.values()), ()))
    if not rows or any(each > 0 and each % rows == 0 for each in whole_numbers(operands)):
        return []
    if operands.restating or operands.extents:
        return []
    if any(
        (each.is_sorted and operands.shapes[name] == (rows,))
        or (each.is_distinct and operands.shapes[name][:1] == (rows,))
        for name, each in operands.indices.items()
    ):
        return []
    lacking = operands.weights - {name for name, each in tensors.items() if each.shape[1:] and len(each) == rows}
    return [name for name, each in tensors.items() if len(each) == rows and name not in lacking]
