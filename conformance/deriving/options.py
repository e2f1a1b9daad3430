"""The other values that an example's numbers and booleans can have."""

import enum
import inspect
import itertools
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from types import CodeType
from typing import Any

import numpy
import torch

from conformance.deriving.example import signature_of
from conformance.spec import policy
from conformance.torch_compat import tree_leaves

_MOST_AXES, _MOST_BY_AXIS, MOST_CASES = 6, 4, 12
_KINDRED_DTYPES = (
    (torch.float8_e4m3fn, torch.float8_e5m2),
    (torch.float16, torch.bfloat16),
    (torch.int32, torch.int64),
)
_PLAIN = (int, float, str, enum.Enum, torch.dtype, type(None))
_ANYTHING = [inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD]
RESULT_DTYPE = "(out|result).*dtype"  # the name of an option that says which it is to have
_ENDS = (("min", "max"), ("low", "high"), ("lower", "upper"), ("start", "end"))
_REDUCTIONS = ("mean", "sum", "none")
# For an option that is None. Any other name more likely stands for a tensor.
_FOR_NONE = {
    "cap": (30.0, 2.0),
    "window": (4, 33),
    "scale": (0.3,),
    "limit": (2.0,),
    "cl(ip|amp)": (2.0,),
    "top_?k": (3,),
    RESULT_DTYPE: (torch.float32,),
}
_LEAST_BLOCK, _LARGEST_BLOCK = 8, 8192


def shared_defaults(callables: Sequence[Any], positional: int, given: Collection[str]) -> dict[str, Any]:
    """The options that the example leaves out, and that the kernel and the reference have with the same default.

    A built-in function, or a wrapper that hands on whatever it gets, is taken to have those of the other.
    """
    found = []
    for parameters in (signature_of(each).values() for each in callables):
        later = (it for at, it in enumerate(parameters) if at >= positional or it.kind == it.KEYWORD_ONLY)
        plain = {it.name: it.default for it in later if isinstance(it.default, _PLAIN) or _is_short(it.default)}
        if [each.kind for each in parameters] not in ([], _ANYTHING):
            found.append({name: value for name, value in plain.items() if name not in given})
    first, *others = found or [{}]
    return {name: value for name, value in first.items() if all(each.get(name, ...) == value for each in others)}


def code_of(function: Any) -> CodeType | None:
    return getattr(inspect.unwrap(getattr(function, "forward", function)), "__code__", None)


def words_in(callables: Sequence[Any]) -> list[str]:
    """The strings in the code of the first that is no built-in, among which are the values of its options."""
    constants = getattr(next(filter(None, map(code_of, callables)), None), "co_consts", ())
    return [each for each in tree_leaves(constants) if type(each) is str and each.isidentifier()]


def _is_an_axis(name: str, value: Any) -> bool:
    return type(value) is int and name in ("dim", "axis") and value < _MOST_AXES


def _is_short(value: Any) -> bool:
    """A tuple of a few numbers, such as an optimiser's betas."""
    return type(value) is tuple and 2 <= len(value) <= _MOST_BY_AXIS and {*map(type, value)} in ({int}, {float})


def _is_by_axis(value: Any) -> bool:
    """Such as a stride, a padding or the two sides of a window."""
    return _is_short(value) and type(value[0]) is int


def _is_a_block(value: Any) -> bool:
    return type(value) is int and value >= _LEAST_BLOCK and value.bit_count() == 1


def candidates(name: str, value: Any) -> Iterator[Any]:
    """The dearest last. 0 and negative numbers often mean "off", so unasked only an axis or a padding gets them."""
    if value is None:
        yield from next((each for word, each in _FOR_NONE.items() if re.search(word, name.lower())), ())
    elif isinstance(value, bool):
        if "sorted" not in name.lower():  # that leaves an order open, or promises one
            yield not value
    elif isinstance(value, enum.Enum):
        yield from itertools.islice(type(value), MOST_CASES)
    elif isinstance(value, float) and math.isfinite(value):
        others = (value / 4, math.sqrt(value)) if 0 < value < 1 else (0.4 * value, 2.5 * value) if value else (0.1,)
        yield from (float(f"{each:.3g}") for each in others)
    elif isinstance(value, torch.dtype):
        yield from (other for kin in _KINDRED_DTYPES if value in kin for other in kin)
        yield from [torch.float32] * bool(value.itemsize == 2 and re.search(RESULT_DTYPE, name.lower()))
    elif _is_an_axis(name, value):
        yield from (0, 1, -1, -2)
    elif _is_a_block(value):
        yield value * 3 // 4 + 1
        yield from (2**power for power in range(3, _LARGEST_BLOCK.bit_length()))
    elif isinstance(value, int):
        yield from [0] * (name in ("pad", "padding"))
        yield from sorted({1, 2, 3, 8} | ({value + 1, 2 * value, 4 * value} if value > 0 else {16}))
    elif _is_by_axis(value):
        for at, own in enumerate(value):
            others = (3, 33) if own < 0 else (own + 1, abs(own - 1))
            yield from ((*value[:at], each, *value[at + 1 :]) for each in others)
    elif _is_short(value):  # they may be the ends of a range, so they stay in order
        changed = ((*value[:at], it, *value[at + 1 :]) for at, own in enumerate(value) for it in candidates(name, own))
        yield from (each for each in changed if (numpy.argsort(each) == numpy.argsort(value)).all())
    elif isinstance(value, str) and name == "reduction" and value in _REDUCTIONS:
        yield from _REDUCTIONS


def with_fp32_decays(value: Any) -> Any:
    """Rounded where it is so near 1 that `1 - value` magnifies that past fp32's usual noise, or else itself."""
    if type(value) is tuple and any(with_fp32_decays(each) is not each for each in value):
        return tuple(map(with_fp32_decays, value))
    return float(numpy.float32(value)) if type(value) is float and 0 < (1 - value) * policy.FP32_JITTER < 1 else value


def keeps_its_side(name: str, other: Any, options: Mapping[str, Any]) -> bool:
    """Of two ends of a range, such as quant_min and quant_max, neither passes their middle."""
    ends = [options.get(name.replace(*swap)) for pair in _ENDS for swap in (pair, pair[::-1]) if swap[0] in name]
    own, numbers = options[name], (int, float)
    middles = ((own + end) / 2 for end in ends if all(type(it) in numbers for it in (own, other, end)) and own != end)
    return all((other - middle) * (own - middle) > 0 for middle in middles if math.isfinite(middle))


def is_a_tile(name: str, value: Any, has_pages: bool = False) -> bool:
    """The size of the pieces in which a kernel works. Beside tables of integers, a block may be a page instead."""
    words = ("chunk", "tile", *["block"] * (not has_pages))
    return _is_a_block(value) and any(word in name.lower() for word in words)


def counts_splits(name: str, value: Any) -> bool:
    """The parts of a sum that a kernel works out apart, as in split-K and in flash decoding."""
    return type(value) is int and bool(re.search(r"(^n|^num|kv|^k)_?splits?$|^splits$|^split_?k$", name.lower()))


def names_a_group_size(name: str, value: Any) -> bool:
    return "group" in name.lower() and _is_a_block(value)


def may_size_groups(name: str, value: Any, shapes: Mapping[str, Sequence[int]]) -> bool:
    """Or the blocks that have a scale each. A block that is as long as an axis is more likely a page."""
    is_a_block = "block" in name.lower() and _is_a_block(value) and not any(value in each for each in shapes.values())
    return names_a_group_size(name, value) or (is_a_block and follows_a_shape(name, value, shapes))


def is_a_group_size(name: str, value: Any, shapes: Mapping[str, Sequence[int]]) -> bool:
    """Of the elements that share a scale. An axis of that length then has it by chance."""
    lengths = {length for shape in shapes.values() for length in shape}
    return names_a_group_size(name, value) and any(n > 1 and n * value in lengths for n in lengths)


def follows_a_shape(name: str, value: Any, shapes: Mapping[str, Sequence[int]]) -> bool:
    """Whether it may be the length of an axis, or the size of the groups that one tensor has a scale for."""
    if _is_by_axis(value):  # or the parts into which one is cut
        return any(follows_a_shape(name, each, shapes) for each in (*value, sum(value)))
    if type(value) is not int or value < 2 or _is_an_axis(name, value):
        return False
    is_a_count = name.lower().startswith(("n_", "num", "batch")) or value >= _LEAST_BLOCK // 2 + 1
    if any(value in shape[not is_a_count :] for shape in shapes.values()):
        return True
    pairs = (
        pair
        for one in shapes.values()
        for other in shapes.values()
        for pair in zip(one[::-1], other[::-1], strict=False)
    )
    return value >= _LEAST_BLOCK and any(short > 1 and math.ceil(long / value) == short < long for long, short in pairs)
