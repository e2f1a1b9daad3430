"""Arguments that say how much of a tensor is in use. They must stay within it when its size changes."""

import bisect
import contextlib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from conformance.oracle.operators import traits_of
from conformance.oracle.widening import Widening

# By comparison: whether a position equal to the length is still in use, when the length is its second argument.
_INCLUDES_THE_END = {"lt": False, "ge": False, "le": True, "gt": True}
_OVERRUN, _PAGE = 64, 8


class Ends(Widening):
    """Notes where the reference cuts a tensor off, or masks positions, and how much room there was."""

    def __init__(self) -> None:
        super().__init__(torch.float32)
        self.room: dict[int, int] = {}
        self.counts: set[int] = set()  # up to which it has made positions
        self.has_raised = True

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = traits_of(operator).name
        if name == "slice" and len(args) > 3 and args[3] is not None:
            self._note(args[3], args[0].shape[args[1]])
        elif name == "arange":
            self.counts.add(args[min(1, len(args) - 1)])
        elif name in _INCLUDES_THE_END:
            for at in (0, 1):
                positions, length = args[at], torch.as_tensor(args[1 - at])
                if (
                    _are_whole(positions)
                    and _are_whole(length)
                    and positions.min() == 0
                    and length.min() == length.max()
                ):
                    self._note(int(length.max()), int(positions.max()) + (_INCLUDES_THE_END[name] == bool(at)))
        return super().__torch_dispatch__(operator, types, args, kwargs)

    def _note(self, end: int, room: int) -> None:
        self.room[end] = min(room, self.room.get(end, room))


@dataclass(frozen=True)
class Capacity:
    """The most that a length may be."""

    at_first: int  # at the example's sizes
    growth: Mapping[str, tuple[int, float]]  # for a size: its length there, and what each further element adds

    def ratio(self, sizes: Mapping[str, int]) -> float:
        steps = ((sizes[size] - first) * step for size, (first, step) in self.growth.items())
        return math.prod(max(0, 1 + each / self.at_first) for each in steps)

    def at(self, sizes: Mapping[str, int]) -> int:
        return math.floor(self.at_first * self.ratio(sizes) + 1e-6)

    def scaled(self, lengths: Tensor, sizes: Mapping[str, int]) -> Tensor:
        scaled = (lengths.double() * self.ratio(sizes)).ceil().clamp(max=self.at(sizes))
        if self.ratio(sizes) >= 2:  # or a ragged length would come to end where a page does
            scaled -= ((lengths % _PAGE != 0) & (lengths < self.at_first) & (scaled % _PAGE == 0)).double()
        return torch.where(lengths < 0, lengths, scaled.to(lengths.dtype))


def find_capacity(
    longest: int, sizes: Mapping[str, int], run: Callable[[int | None, Mapping[str, int], Ends], object]
) -> Capacity | None:
    """None if the argument is no length. `run` calls the reference with every element of it at one value, if given."""

    def watched(value: int | None, changed: Mapping[str, int]) -> Ends:
        with contextlib.suppress(Exception):  # what it did up to then still tells
            run(value, changed, mode := Ends())
            mode.has_raised = False
        return mode

    def most_taken(least: int, changed: Mapping[str, int]) -> int:
        """Up to `far`. It is most often `least` itself."""
        if watched(least + 1, changed).has_raised:
            return least
        return bisect.bisect(range(far), False, least + 2, key=lambda value: watched(value, changed).has_raised) - 1

    # A value at which nothing else ends, so that any such end comes from this argument.
    first, far = watched(None, {}), _OVERRUN * longest + 3
    taken = {*first.room, *first.counts}
    if (marker := next((value for value in range(longest - 1, 0, -1) if value not in taken), None)) is None:
        return None
    found = watched(marker, {})
    if 2 * marker in found.room and 2 * marker not in taken:  # a step, such as the length of a chunk
        return None
    if found.room.get(marker, 0) >= longest:
        # A reference that gathers only the pages in use shows all its room only to a length that overruns it.
        if not found.room[marker] <= (most := watched(far, {}).room.get(far, far)) < far // 2:
            far, most = marker, found.room[marker]
        doubled = {size: watched(far, {size: 2 * length}).room.get(far, most) for size, length in sizes.items()}
    elif marker in found.counts and not watched(longest, {}).has_raised and watched(far, {}).has_raised:
        most = most_taken(longest, {})  # it looks each position up, and raises past the last
        far = 2 * most + 1
        doubled = {size: most_taken(most, {size: 2 * length}) for size, length in sizes.items()}
    else:
        return None
    growth = {size: (sizes[size], (room - most) / sizes[size]) for size, room in doubled.items()}
    return Capacity(most, {size: each for size, each in growth.items() if each[1]})


def _are_whole(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in (torch.int32, torch.int64) and value.numel() > 0
