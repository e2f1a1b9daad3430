"""What a reference's forward pass costs at any sizes, from watching it at a few small ones."""

import contextlib
import math
import textwrap
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from conformance.oracle.operators import traits_of
from conformance.oracle.place import NeedsHostError, Place
from conformance.oracle.problem import Problem
from conformance.oracle.reference import evaluate_widened
from conformance.oracle.widening import COST_OF_A_CALL, Widening, hidden_work
from conformance.spec.op import Op, Profile
from conformance.spec.precision import Precision
from conformance.spec.profiles import Limits
from conformance.torch_compat import TorchDispatchMode, tree_leaves

EXAMPLE = "example"
_LONGEST_REASON = 120
_NOISE = 0.02  # lengths that are drawn at random change the work by this share
_ROUGHLY = 0.3  # a power this near a whole number is that number
_JOINS = (torch.ops.aten.cat.default, torch.ops.aten.stack.default)
Powers = tuple[tuple[str, int, int], ...]  # for each size that matters: its power as it shrinks, and as it grows


class Tally(Widening):
    """The elements that each call of each operator makes."""

    def __init__(self) -> None:
        super().__init__(torch.float32)
        self.made: dict[object, list[int]] = defaultdict(list)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = self.work
        result = super().__torch_dispatch__(operator, types, args, kwargs)
        if hidden := hidden_work(traits_of(operator), args):  # it grows by other powers than the result does
            self.made[operator, "hidden"].append(hidden)
        if operator in _JOINS:  # its backward pass has a call for each part
            self.made[operator, "parts"] += [0] * len(args[0])
        self.made[operator].append(max(0, self.work - before - COST_OF_A_CALL - hidden))
        return result


class Counting(TorchDispatchMode):
    """The elements that ordinary code makes."""

    elements = each_call = 0  # a call may count for some too
    most = math.inf  # elements, past which it stops the code

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        self.elements += self.each_call
        if not operator.is_view:
            self.elements += sum(each.numel() for each in tree_leaves(result) if torch.is_tensor(each))
        if self.elements > self.most:
            raise MemoryError
        return result


def first_problem(op: Op, settings: Mapping[str, Any], precision: Precision, place: Place) -> Problem:
    profile = Limits().fit(op, Profile(EXAMPLE, **settings))
    return replace(Problem.draw(op, profile, precision, "cpu", seed=0, place=place), backward=False)


def work_at(op: Op, settings: Mapping[str, Any], place: Place, mode: Widening | None = None) -> int | str:
    """In elements, or else the error that the reference raises."""
    try:
        problem, mode = first_problem(op, settings, Precision(), place), mode or Widening(torch.float32)
        evaluate_widened(problem, mode, Precision())
    except Exception as raised:
        error = raised.__cause__ if isinstance(raised, NeedsHostError) else raised
        return f"{type(error).__name__}: {textwrap.shorten(str(error), _LONGEST_REASON, placeholder=' ...')}"
    if isinstance(mode, Tally):
        mode.made[None] = [each.numel() for each in problem.tensors.values()]
    return mode.work + problem.elements


def shapes_at(op: Op, settings: Mapping[str, Any], place: Place) -> list[torch.Size] | None:
    """Of the results, unless the reference raises."""
    with contextlib.suppress(Exception):
        found = evaluate_widened(first_problem(op, settings, Precision(), place), Widening(torch.float32), Precision())
        return [each.shape for each in found.outlines.values()]
    return None


@dataclass(frozen=True)
class WorkModel:
    """Sums of products of powers of the sizes. It errs on the high side."""

    sizes: Mapping[str, int]
    element_terms: Mapping[Powers, float]
    call_terms: Mapping[Powers, float]

    @classmethod
    def of(
        cls,
        op: Op,
        settings: Mapping[str, Any],
        sizes: Mapping[str, int],
        place: Place,
        with_followers: Callable[[Mapping[str, int]], Mapping[str, int]] = dict,
    ) -> "WorkModel":
        def watched(changed: Mapping[str, int]) -> Mapping[object, list[int]] | None:
            every = {**settings, **sizes, **with_followers(changed)}
            found = work_at(op, every, place, tally := Tally())
            if isinstance(found, str) and not place.is_host:
                found = work_at(op, every, Place(), tally := Tally())
            return tally.made if isinstance(found, int) else None

        first = watched({}) or {}
        doubled = {size: watched({size: 2 * length}) for size, length in sizes.items()}
        loops = any(len(each.get(key, ())) != len(first[key]) for each in doubled.values() if each for key in first)
        halved = {size: watched({size: length // 2}) for size, length in sizes.items() if loops and length % 2 == 0}
        elements, calls = defaultdict[Powers, float](float), Counter[Powers]()
        for operator, made in first.items():
            others = {size: each and each.get(operator, made) for size, each in doubled.items()}
            calls[_powers(len(made), {size: each and len(each) for size, each in others.items()})] += len(made)
            for powers, amount in _terms(made, others, {n: it.get(operator, ()) for n, it in halved.items() if it}):
                elements[powers] += amount
        return cls(sizes, elements, calls)

    def elements(self, sizes: Mapping[str, int]) -> float:
        return self._sum(self.element_terms, sizes)

    def total(self, sizes: Mapping[str, int]) -> float:
        return self.elements(sizes) + COST_OF_A_CALL * self._sum(self.call_terms, sizes)

    def counts_every_size(self) -> bool:
        return self.sizes.keys() <= {size for powers in self.element_terms for size, _, _ in powers}

    def looped_over(self) -> set[str]:
        """The sizes with which the number of calls grows."""
        return {size for powers in self.call_terms for size, shrinking, _ in powers if shrinking}

    def _sum(self, terms: Mapping[Powers, float], sizes: Mapping[str, int]) -> float:
        total = 0.0
        for powers, amount in terms.items():
            for size, shrinking, growing in powers:
                ratio = sizes.get(size, self.sizes[size]) / self.sizes[size]
                amount *= ratio ** (growing if ratio > 1 else shrinking)
            total += amount
        return total


def _terms(
    made: Sequence[int], doubled: Mapping[str, Any], halved: Mapping[str, Any]
) -> Iterator[tuple[Powers, float]]:
    """Call by call, unless a loop changes their number. A square may hide in their sum, which a parabola shows."""
    if not any(each and len(each) != len(made) for each in doubled.values()):
        for index, amount in ((index, amount) for index, amount in enumerate(made) if amount):
            yield _powers(amount, {size: each and each[index] for size, each in doubled.items()}), amount
    elif amount := sum(made):
        sums = {size: each and sum(each) for size, each in doubled.items()}
        yield _powers(amount, sums), amount
        for size in (size for size in halved if sums[size] and sums[size] < 2 ** (1 + _ROUGHLY) * amount):
            if (square := (sums[size] - 3 * amount + 2 * sum(halved[size])) / 1.5) > _NOISE * amount:
                yield _powers(amount, sums | {size: 4 * amount}), square


def _powers(amount: int, doubled: Mapping[str, Any]) -> Powers:
    """A size that the reference does not take at twice its length may still be squared."""
    found = []
    for size, other in doubled.items():
        power = math.log2(max(other, amount) / amount) if other is not None else None
        ends = (0, 2) if power is None else (math.floor(power + _ROUGHLY), math.ceil(power - _ROUGHLY))
        found += [(size, *ends)] * any(ends)
    return tuple(found)
