"""Tensors for an argument that is None. The reference shows which shapes they may have, but not which one is meant."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from conformance.deriving.levels import mask_at
from conformance.spec.space import INVENTED, Level

Shape = tuple[int, ...]
_MOST_AXES, _MOST_MADE, _MOST_TRIED, _MOST_TAKEN = 5, 24, 200, 12
_FLOATS: Mapping[str, Callable[[Shape], Tensor]] = {
    "random": torch.randn,
    "positive": lambda shape: 0.25 + 0.7 * torch.rand(shape),
    "negative": lambda shape: -torch.rand(shape),
    "binary": lambda shape: torch.randint(2, shape).float(),
}
_MASKS: Mapping[str, Callable[[Shape], Tensor]] = {
    "scattered": lambda shape: mask_at(torch.Size(shape), "random"),
    "prefix": lambda shape: mask_at(torch.Size(shape or (1,)), "prefix").view(shape),
    "suffix": lambda shape: ~_MASKS["prefix"](shape),
    "additive": lambda shape: _MASKS["prefix"](shape).float().log(),
}


@dataclass(frozen=True)
class Invented:
    shape: Shape
    values: str
    dtype: Literal["A", "fp32"] = "A"

    def drawn(self) -> Tensor:
        """Always the same, so that one which was seen to matter to the reference still does."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(1)
            return {**_FLOATS, **_MASKS}[self.values](self.shape)

    def settings(self, name: str) -> dict[str, "Invented"]:
        return {name + INVENTED: self}


def is_named_a_mask(name: str) -> bool:
    return "mask" in name.lower()


def shapes_taken(given: Sequence[Shape], made: Iterable[Shape], takes: Callable[[Shape], bool]) -> list[Shape]:
    """Those with the most axes come first. None at all, if there are too many to try.

    It starts from the axes of the reference's tensors. A shape that is taken gets one more, since it may be broadcast.
    """
    parts = (part for each in given for count in range(_MOST_AXES + 1) for part in itertools.combinations(each, count))
    ends = (each[start:] for each in itertools.islice(made, _MOST_MADE) for start in range(len(each)))
    lengths, taken = dict.fromkeys([1, *itertools.chain(*given)]), []

    def is_padded(shape: Shape) -> bool:
        return shape[:1] == (1,) != given[0][:1]

    def has_spare_elements(shape: Shape) -> bool:
        """The reference slices, indexes or sums it, where a kernel may count on the exact length."""
        return any(takes((*shape[:dim], n - 1, *shape[dim + 1 :])) for dim, n in enumerate(shape) if n > 2)

    queue = [*dict.fromkeys(itertools.filterfalse(is_padded, (*parts, *ends)))]
    for shape in queue:
        if len(queue) > _MOST_TRIED:
            return []
        if takes(shape) and not has_spare_elements(shape):
            taken.append(shape)
            queue += [(n, *shape) for n in lengths if (n, *shape) not in queue and len(shape) < _MOST_AXES]

    taken = [*itertools.filterfalse(is_padded, taken)]
    return sorted(taken, key=lambda each: (-len(each), -math.prod(each))) if len(taken) <= _MOST_TAKEN else []


def tensors_of(name: str, shapes: Sequence[Shape]) -> list[Invented]:
    kinds = [*_MASKS, "binary"] if is_named_a_mask(name) else _FLOATS
    return [Invented(shape, values) for values in kinds for shape in shapes]


def invented_levels(name: str, tensors: Iterable[Invented], *, has_halves: bool, learns: bool) -> Iterator[Level]:
    """The first of each group needs no gradient."""
    for each in tensors:
        shape, values, is_float = each.shape, each.values, each.drawn().is_floating_point()
        for tensor in (each, *[Invented(shape, values, "fp32")] * (has_halves and is_float)):
            size, dtype = "x".join(map(str, shape)) or "scalar", " in fp32" * (tensor.dtype == "fp32")
            label, settings = f"{values} {size}{dtype}", tensor.settings(name)
            words = f"{name} is a {values} tensor of shape {list(shape)}{dtype}"
            yield Level(name, label, words, settings, label, is_a_guess=True)
            if learns and not is_named_a_mask(name):
                learned = {**settings, f"{name}.grad": True}
                yield Level(name, f"learned {label}", f"{words} that needs a gradient", learned, label, is_a_guess=True)
