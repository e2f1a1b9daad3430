"""Whether two random functions have one distribution, from many calls of each. docs/method/quantised.md gives the test.

The first half of the calls shows what to look for, and the second half is scored. A call's score is a mean over its
elements, so the calls are independent however the elements depend on each other.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from conformance.oracle.reference import Key

FALSE_ALARMS = 1e-10  # for one input
_MOST_ELEMENTS, _SIDE = 4096, 64

Samples = Mapping[Key, Tensor]  # each is rows × columns × calls
Scores = dict[tuple[Key, str], Tensor]  # by result and by what is looked for: one for each call


@dataclass(frozen=True)
class Difference:
    key: Key
    what: str
    sigmas: float
    p_value: float  # an upper bound on the chance of so large a one, among all that were looked for


def part_of(result: Tensor) -> Tensor:
    """Evenly spaced rows and columns, with the first and the last."""
    matrix = result.reshape(-1, result.shape[-1] if result.dim() > 1 else 1)
    for dim in (0, 1) if matrix.numel() > _MOST_ELEMENTS else ():
        kept = min(matrix.shape[dim], max(_SIDE, _MOST_ELEMENTS // matrix.shape[1 - dim]))
        matrix = matrix.index_select(dim, torch.linspace(0, matrix.shape[dim] - 1, kept).long().to(matrix.device))
    return matrix.cpu().double().nan_to_num(3e300, 2e300, -2e300)


def excesses(own: Samples, true: Samples, rounding: Mapping[Key, float]) -> Scores:
    """Its scores, less the reference's. Values count as equal if they are within that share of their size."""
    found: Scores = {}
    sizes: dict[Key, list[Tensor]] = {}
    for key in own:
        half = own[key].shape[-1] // 2
        seen = _Seen(true[key][..., :half], rounding[key])
        learnt, *tested = (seen.snapped(t) for t in (own[key][..., :half], own[key][..., half:], true[key][..., half:]))
        ours, theirs = (dict(seen.scores(each, learnt)) for each in tested)
        found |= {(key, what): (ours[what] - theirs[what]).mean((0, 1)) for what in ours}
        sizes[key] = [seen.size(each) for each in tested]
    for key, other in itertools.combinations(sizes, 2):
        if sizes[key][0].shape == sizes[other][0].shape:
            ours_, theirs_ = (a * b for a, b in zip(sizes[key], sizes[other], strict=True))
            found[other, f"does not follow the draw of {key[1]}"] = (ours_ - theirs_).mean((0, 1))
    return found


def largest_shift(excess: Scores) -> float:
    """Less twice its standard error."""
    return max((max(0, (each.sum().abs() - 2 * each.norm()).item()) / len(each) for each in excess.values()), default=0)


def differences(excess: Scores, allowed: float = 0) -> list[Difference]:
    """Beyond a mean excess that is `allowed`, the clearest first.

    Where the two are alike, each call's excess is as likely to have either sign, and Hoeffding's bound holds.
    """
    found = []
    for (key, what), each in excess.items():
        sigmas = max(0, each.sum().abs().item() - allowed * len(each)) / (each.norm().item() or math.inf)
        found.append(Difference(key, what, sigmas, 2 * len(excess) * math.exp(-(sigmas**2) / 2)))
    return sorted(found, key=lambda each: -each.sigmas)


class _Seen:
    """The values that the reference has given, for each element."""

    def __init__(self, values: Tensor, rounding: float) -> None:
        self._values, self._rounding = values.sort().values.contiguous(), rounding
        self._usual = values.where(values.abs() < 1e300, 0).square().mean().sqrt()

    def snapped(self, values: Tensor) -> Tensor:
        above = torch.searchsorted(self._values, values.contiguous()).clamp_(max=self._values.shape[-1] - 1)
        low, high = (self._values.gather(-1, each) for each in ((above - 1).clamp(min=0), above))
        nearest = low.where((values - low).abs() < (values - high).abs(), high)
        return nearest.where((values - nearest).abs() <= self._rounding * nearest.abs().maximum(self._usual), values)

    def size(self, values: Tensor) -> Tensor:
        """Their centred ranks, counted away from zero."""
        return (_share_and_rank(self._values, values)[1] - 0.5) * self._values.sum(-1, keepdim=True).sign()

    def scores(self, values: Tensor, kernels: Tensor) -> Iterator[tuple[str, Tensor]]:
        """Each spans at most 1. `kernels` are the kernel's own earlier values."""
        (share, rank), calls = _share_and_rank(self._values, values), self._values.shape[-1]
        own_share = _share_and_rank(kernels.sort().values.contiguous(), values)[0]
        leaning = (_share_and_rank(self._values, kernels)[1] - 0.5).mean(-1, keepdim=True) * math.sqrt(calls)
        yield "has values that the reference never gave", (share == 0).double()
        yield "lacks values that the reference gives", ((own_share == 0) & (share * calls > 2)).double()
        yield "is more or less spread out than the reference's", (share * calls).log1p() / math.log1p(calls)
        yield "favours some values", (own_share - share) / (own_share + share + 4 / calls) / 2
        yield "leans to one side in some elements", (rank - 0.5) * leaning.clamp(-1, 1)
        yield "is too high or too low on average", rank
        yield "is too large or too small on average", (size := self.size(values))
        for dim, neighbours in enumerate(("rows", "columns")):
            if size.shape[dim] > 1:
                yield f"has {neighbours} that depend on each other unlike the reference's", size * size.roll(1, dim)


def _share_and_rank(ordered: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    first, end = (torch.searchsorted(ordered, values.contiguous(), right=side).double() for side in (False, True))
    return (end - first) / ordered.shape[-1], (first + end) / (2 * ordered.shape[-1])
