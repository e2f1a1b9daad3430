"""The rule that takes each of an op's sizes, in turn, past the limits that real kernels have."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

# The shortest and the longest length, and any settings without which that size would show nothing.
SizeRange = tuple[int, int] | tuple[int, int, Mapping[str, Any]]

# For each dimension in turn. The last three are past a block of 1024, past one of 8192, and past 16 bits.
LENGTHS = {
    "one": (1, "a dimension of size one squeezed away, or read past its end"),
    "narrow": (7, "a dimension shorter than a block, or a count that is off by one"),
    "usual": (768, "a count of blocks or warps that is no power of two"),
    "odd": (1031, "a ragged last block, or only the first block handled"),
    "long": (8195, "a path for long dimensions, or sums over this one kept in half precision"),
    "many": (66001, "a 16-bit count or index, or sums in half precision"),
}
_ALIGNMENT = 8
_AT_THE_LONGEST = "a limit of a block or a grid, a 16-bit index, or sums in half precision"
_NEARLY = 0.95
_SHORT = 8  # the other sizes, beside one that is not past the first step


def long_sizes(
    sizes: Mapping[str, int], ranges: Mapping[str, SizeRange], written: Mapping[str, Mapping[str, Any]]
) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Each profile's name, aim and settings. It leaves out the lengths that the `written` profiles stand for."""
    known, table = dict(written), {kind: LENGTHS[kind] for kind in ("usual", "odd", "long")}
    # No smaller multiple is tried here, so the long one is aligned for the kernels that demand it.
    table["long"] = math.ceil(table["long"][0] / _ALIGNMENT) * _ALIGNMENT, table["long"][1]
    for size, (_, longest, *needed) in ranges.items():
        steps = [(kind, *step) for kind, step in table.items() if step[0] < longest]
        steps = steps[longest < table["long"][0] :]  # a size with a short range is a dear one
        steps.append(("longest", longest, _AT_THE_LONGEST))
        for (kind, length, finds), beyond in zip(steps, [*(step[1] for step in steps[1:]), float("inf")], strict=True):
            lengths = [each.get(size, sizes[size]) for each in known.values()]
            if (name := f"{kind}_{size}") in known or any(length <= each / _NEARLY < beyond for each in lengths):
                continue
            small = _SHORT if length <= table["odd"][0] else 0
            others = {other: max(each[0], min(sizes[other], small)) for other, each in ranges.items()}
            known[name] = settings = {**others, **dict(*needed), size: length}
            yield name, finds, settings
