"""What a kernel demands of its sizes, beyond what the reference does. It is found by trying a few aligned ones."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations

from conformance.results.failure import Skip
from conformance.spec.room import Bound, Room
from conformance.spec.space import LONGEST

Lengths = Mapping[str, int]  # the other sizes are as in the first input
Refusal = Callable[[Lengths], Skip | None]  # None if they ran
_MOST_PEERS = 3
_FAR = 4  # times the longest other size


class Demands:
    def __init__(self, usual: Lengths, room: Room) -> None:
        self._usual, self._room = usual, replace(room, example={**usual, **room.example})
        self._tied: dict[str, Sequence[str]] = {}  # by size, those that stay in proportion to it
        self._multiple_of: dict[str, str] = {}  # as the heads of the queries are of those of the keys
        self.shortest: dict[str, int] = {}  # these lengths are taken together
        self._refused: list[tuple[str, range, Skip]] = []

    @property
    def followers(self) -> set[str]:
        return {peer for peers in self._tied.values() for peer in peers}

    def refusal_of(self, size: str, length: int) -> Skip | None:
        """That of a length which was nearer to the usual one."""
        return next((skip for name, lengths, skip in self._refused if name == size and length in lengths), None)

    def met(self, chosen: Lengths) -> dict[str, int]:
        """With the sizes that must follow those."""
        lengths = self.with_ties(chosen)
        lengths |= self.with_ties(self._room.followers({**self._usual, **lengths}, lengths))
        for size, divisor in self._multiple_of.items():
            length, unit = (lengths.get(each, self._usual[each]) for each in (size, divisor))
            lengths |= self.with_ties({size: math.ceil(length / unit) * unit}) if length % unit else {}
        return lengths

    def with_ties(self, chosen: Lengths) -> dict[str, int]:
        ties = ((size, peer) for size in chosen for peer in self._tied.get(size, ()))
        return {**chosen, **{peer: self._in_proportion(peer, size, chosen[size]) for size, peer in ties}}

    def learn(self, allowed: Mapping[str, Sequence[int]], refusal: Refusal) -> None:
        """`allowed` has the lengths that the search may try."""
        doubled = {size: [2 * self._usual[size]] * (2 * self._usual[size] < max(it)) for size, it in allowed.items()}
        allowed = {size: sorted({*lengths, *doubled[size]}) for size, lengths in allowed.items()}
        self._learn_ties(allowed, refusal)
        sizes = sorted((size for size in allowed if size not in self.followers), key=self._usual.__getitem__)
        for size in sizes:
            self.shortest[size] = self._usual[size]
            for length in self._divisors(size, allowed[size]):
                if not (skip := refusal(self.shortest | {size: length})):
                    self.shortest[size] = length
                    break
                self._refused.append((size, range(2, length + 1), skip))
        for size in sizes:
            self._learn_bound(size, allowed[size], refusal)

    def _learn_ties(self, allowed: Mapping[str, Sequence[int]], refusal: Refusal) -> None:
        """Such as the widths of keys and of values, or a width and its number of scales."""

        def changes(size: str) -> bool:
            longer = [each for each in allowed[size] if each > self._usual[size] and each % self._usual[size] == 0]
            return not all(refusal({size: each}) for each in (*self._divisors(size, allowed[size])[-1:], *longer[:1]))

        stuck = sorted((size for size in allowed if not changes(size)), key=self._usual.__getitem__, reverse=True)
        while stuck:
            size = stuck.pop(0)
            for peers in _some_of([each for each in stuck if self._usual[size] % self._usual[each] == 0]):
                self._tied[size] = peers
                if changes(size):
                    stuck = [each for each in stuck if each not in peers]
                    break
                del self._tied[size]

    def _learn_bound(self, size: str, allowed: Sequence[int], refusal: Refusal) -> None:
        """Such as no more queries than keys."""
        small, usual = self.shortest, self._usual
        far = next((each for each in allowed if each % usual[size] == 0 and each >= _FAR * max(small.values())), None)
        if far is None or not (skip := refusal({**small, size: far})):
            return
        peers = [each for each in small if each != size]
        shares = [(peer, length) for peer in peers if (length := self._in_proportion(peer, size, far)) < far]
        for peer, length in (*shares, *((peer, far) for peer in peers)):
            if not refusal({**small, size: far, peer: length}):
                is_divisible = length == far and usual[peer] % usual[size] == 0 and size not in self._multiple_of
                if is_divisible and refusal({**small, size: far, peer: far * 3 // 2}):
                    self._multiple_of[peer] = size
                bound = Bound([size], [peer], spare=usual[peer] / usual[size] if length == far else 1)
                self._room = replace(self._room, bounds=[*self._room.bounds, bound])
                return
        self._refused.append((size, range(far, LONGEST + 1), skip))

    def _in_proportion(self, peer: str, size: str, length: int) -> int:
        return math.ceil(length * self._usual[peer] / self._usual[size])

    def _divisors(self, size: str, lengths: Sequence[int]) -> list[int]:
        return [each for each in lengths if 1 < each < self._usual[size] and self._usual[size] % each == 0]


def _some_of(sizes: Sequence[str]) -> Iterator[Sequence[str]]:
    for count in range(1, _MOST_PEERS + 1):
        yield from combinations(sizes[: 2 * _MOST_PEERS], count)
