"""The signs and the ranges that an example's values keep to."""

from collections.abc import Callable, Collection, Mapping, Sequence

from torch import Tensor

from conformance.deriving.state import is_constant

_FEWEST_FOR_A_RANGE = 8
_UNIT, SHARE = "between -1 and 1", "between 0 and 1"
_RANGES: dict[str, Callable[[float, float], bool]] = {
    SHARE: lambda least, most: least >= 0 and most <= 1,
    "positive": lambda least, most: least > 0,
    "never negative": lambda least, most: least >= 0,
    "never positive": lambda least, most: most <= 0,  # such as the logarithm of a decay, which may well be 0
    _UNIT: lambda least, most: least >= -1 and most <= 1,
}


def ranges_holding(tensor: Tensor) -> list[str]:
    ends = [each.item() for each in tensor.float().aminmax()] if tensor.numel() else None
    return [words for words, holds in _RANGES.items() if ends and holds(*ends)]


def _seeming(example: Tensor, holding: Sequence[str]) -> list[str]:
    """Of the ranges that hold. Values that are merely small keep to none."""
    return [each for each in holding if each != _UNIT or example.float().abs().max() > 0.9]


def meant_ranges(floats: Mapping[str, Tensor], data: Collection[str]) -> dict[str, list[str]]:
    """Those that are part of a kernel's contract. One that all the data keep to only shows how they were drawn."""
    holding = {name: ranges_holding(each) for name, each in floats.items()}
    of_all = {_UNIT}.intersection(*holding.values())
    of_the_data = {*_RANGES}.intersection(*(holding[name] for name in data))
    found = {}
    for name, each in floats.items():
        if "bias" in name.lower() or not each.numel() or not each.float().any():  # these are only added
            continue
        ranges = _seeming(each, holding[name])
        if is_constant(each.float()):  # such as a weight of ones, which is about to be varied
            ranges = [words for words in ranges if words not in (_UNIT, SHARE)]
        found[name] = [words for words in ranges if words not in (of_the_data if name in data else of_all)]
    return found


def range_left(example: Tensor, drawn: Tensor) -> str | None:
    """One that the example's values seem to keep to, and the drawn ones do not."""
    if example.numel() < _FEWEST_FOR_A_RANGE or not drawn.numel() or drawn.isnan().any():
        return None
    example, kept = example.to(drawn.dtype), ranges_holding(drawn)
    return next((words for words in _seeming(example, ranges_holding(example)) if words not in kept), None)
