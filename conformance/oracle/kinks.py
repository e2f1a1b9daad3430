"""Kinks and near ties, where either side is right.

The truth notes what enters each operator that decides something. The floor's draws then take the truth's side, and
measure how far those values move. Further draws push them that far to either side, and nothing else.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from conformance.oracle.operators import (
    COMPARISONS,
    EQUALITIES,
    INTERPOLATIONS,
    KINKS,
    SCALINGS,
    SELECTIONS,
    STAIRS,
    Traits,
)
from conformance.oracle.random_tensors import drawn
from conformance.oracle.rounding import UNIT_ROUNDOFF
from conformance.oracle.ties import Selections
from conformance.oracle.widening import Wide, Widening
from conformance.spec import policy


@dataclass
class Decider:
    """One tensor that a decision rests on."""

    operator: object
    truth: Tensor
    draws: int = 0

    @cached_property
    def moved(self) -> Tensor:
        """The sum of its squared movements in the draws."""
        return torch.zeros_like(self.truth)

    @cached_property
    def upset(self) -> Tensor:
        """Where the other side of an earlier decision changes it."""
        return torch.zeros_like(self.truth, dtype=torch.bool)

    def drawn_as(self, value: Tensor) -> Tensor:
        """Count a draw, and return the truth for it to go on with."""
        self.moved += (value - self.truth).nan_to_num_(0, 0, 0).square_()
        self.draws += 1
        return self.truth

    def reach(self, *, even_if_exact: bool) -> Tensor:
        """Four draws say little of one element, so the whole tensor's mean counts too."""
        spread = ((self.moved + self.moved.mean()) / max(self.draws, 1)).sqrt()
        return policy.KINK_REACH * spread + even_if_exact * (
            UNIT_ROUNDOFF * self.truth.abs().nan_to_num(0, 0, 0) + 1e-30
        )


class Deciding(Widening):
    """Runs each deciding operator on the values that `decide` gives."""

    def __init__(self, dtype: torch.dtype, device: str, deciders: list[Decider]) -> None:
        super().__init__(dtype, device)
        self.deciders = deciders
        self._next: Iterator[Decider] = iter(deciders)

    def decide(self, decider: Decider, value: Tensor, traits: Traits, live: bool) -> Tensor:
        raise NotImplementedError

    def among_ties(self, deciders: list[Decider], equal: Tensor) -> Tensor:
        """`equal` marks the elements that are the maximum, as the backward pass of `amax` finds them."""
        return equal

    def run(self, operator: Any, traits: Traits, args: list[Any], kwargs: dict[str, Any], live: bool) -> Any:
        found = deciders_of(self._next, operator, traits, args, kwargs)
        if not found:
            return operator(*args, **kwargs)
        decided = {at: self.decide(decider, args[at], traits, live) for at, decider in found.items()}
        result = run_as_decided(operator, traits, args, kwargs, decided, self.dtype)
        if traits.name == "eq" and self.in_backward and len(found) == 2:
            return self.among_ties(list(found.values()), result)
        return result


class Truth(Deciding):
    def __init__(self, device: str = "cpu") -> None:
        super().__init__(torch.float64, device, [])
        self.largest_step = 0.0  # of the values in the backward pass that show fp16
        self.operators: set[str] = set()  # those of the forward pass
        self.is_pointwise = True
        self.has_constant = False  # as a factor, which a kernel may round
        self.has_its_derivative = True
        self.selections = Selections()

    def leaving(self, traits: Traits, result: Wide, operands: Sequence[Wide], *, is_statistic: bool) -> None:
        if self.in_backward and result.dtype == torch.float16 and result.numel():
            extremes = [abs(each.item()) for each in result.wide_data.aminmax()]
            self.largest_step = max([self.largest_step, *filter(math.isfinite, extremes)])

    def run(self, operator: Any, traits: Traits, args: list[Any], kwargs: dict[str, Any], live: bool) -> Any:
        if not self.in_backward:
            self.operators.add(traits.name)
            self.is_pointwise &= traits.pointwise or traits.exact
            self.has_constant |= traits.name in SCALINGS and any(map(_is_inexact_factor, [*args, *kwargs.values()]))
            self.has_constant |= traits.name in INTERPOLATIONS
            if traits.name == "clamp_min" and traits.written and live and not torch.is_grad_enabled():
                self.has_its_derivative &= not ((args[0] > 0) & (args[0] < args[1])).any()
        self.deciders += (deciders := new_deciders(operator, traits, args, kwargs))
        result = operator(*args, **kwargs)
        if deciders and traits.name in SELECTIONS and not self.in_backward:
            self.selections.note_selection(operator, traits, args, kwargs, result, len(self.deciders) - 1)
        return result

    def on_integers(self, operator: Any, traits: Traits, args: list[Any], kwargs: dict[str, Any], result: Any) -> None:
        if not self.in_backward:
            self.selections.follow(operator, traits, args, kwargs, result)


class TruthsSide(Deciding):
    def decide(self, decider: Decider, value: Tensor, traits: Traits, live: bool) -> Tensor:
        return decider.drawn_as(value)


class OtherSide(Deciding):
    """Draws come in pairs, which push each value in opposite directions."""

    def __init__(self, device: str, deciders: list[Decider], seed: int, number: int, *, keeps_order: bool) -> None:
        super().__init__(torch.float32, device, deciders)
        self._keeps_order = keeps_order  # of a sort, and the choices of its like
        self._generator, self._direction = torch.Generator().manual_seed(seed + number // 2), (-1) ** number

    def decide(self, decider: Decider, value: Tensor, traits: Traits, live: bool) -> Tensor:
        if traits.name in EQUALITIES or (self._keeps_order and traits.name in SELECTIONS):
            return decider.truth
        selects, push = traits.name in SELECTIONS, self._noise(value)
        # An exact value at a threshold is a kink only for a gradient. Otherwise it is more likely a mask.
        reach = decider.reach(even_if_exact=selects or (live and (traits.name in COMPARISONS or traits.name in KINKS)))
        pushed = decider.truth + reach * (push if selects else push.sign())
        upset = (value - decider.truth).abs() > reach
        decider.upset |= upset
        return torch.where(upset, value, pushed)

    def among_ties(self, deciders: list[Decider], equal: Tensor) -> Tensor:
        top, values = sorted(deciders, key=lambda each: each.truth.numel())
        if top.truth.numel() == values.truth.numel() or top.truth.dim() not in (0, equal.dim()):
            return equal
        near = (values.truth - top.truth).abs() <= values.reach(even_if_exact=True)
        dims = [dim for dim in range(equal.dim()) if not top.truth.dim() or top.truth.shape[dim] == 1]
        lots = self._noise(equal).masked_fill(~(near | equal), -2)
        return (lots == lots.amax(dims, keepdim=True)) & (near | equal)

    def _noise(self, like: Tensor) -> Tensor:
        return drawn(torch.rand, like.shape, like.device, self._generator).mul_(2).sub_(1).mul_(self._direction)


def new_deciders(operator: Any, traits: Traits, args: list[Any], kwargs: dict[str, Any]) -> list[Decider]:
    return [Decider(operator, args[at].detach().clone()) for at in _deciding_places(traits, args, kwargs)]


def deciders_of(
    waiting: Iterator[Decider], operator: Any, traits: Traits, args: list[Any], kwargs: dict[str, Any]
) -> dict[int, Decider]:
    """By the position of their argument. There are none once a run has taken another course than the truth."""
    found = {at: next(waiting, None) for at in _deciding_places(traits, args, kwargs)}
    alike = {at: it for at, it in found.items() if it and (it.operator, it.truth.shape) == (operator, args[at].shape)}
    return alike if len(alike) == len(found) else {}


def run_as_decided(
    operator: Any,
    traits: Traits,
    args: list[Any],
    kwargs: dict[str, Any],
    values: dict[int, Tensor],
    dtype: torch.dtype,
) -> Any:
    """The operator's choice follows `values`, and the figures that it hands on follow `args`."""
    decided = [values.get(at, each) for at, each in enumerate(args)]
    if traits.name in KINKS:
        (at,), kinks = values, KINKS[traits.name][1](args)
        crosses = torch.stack([(args[at] - kink).sign() != (decided[at] - kink).sign() for kink in kinks]).any(0)
        decided[at] = torch.where(crosses, decided[at].to(dtype), args[at])
    if traits.written:
        decided[0] = args[0].copy_(decided[0])
    result = operator(*decided, **kwargs)
    if isinstance(result, tuple) and traits.name in SELECTIONS:
        return operator(*args, **kwargs)[0], result[1]
    return result.to(dtype) if isinstance(result, Tensor) and result.is_floating_point() else result


def _is_inexact_factor(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.numel() == 1
    return isinstance(value, int | float) and math.frexp(value)[0] not in (0, 0.5, -0.5)


def _deciding_places(traits: Traits, args: list[Any], kwargs: dict[str, Any]) -> list[int]:
    if not (traits.decides or traits.name == "_to_copy") or "out" in kwargs or len(traits.written) > 1:
        return []
    if traits.name in KINKS:
        at, kinks = KINKS[traits.name]
        return [at] if kinks(args) else []
    dtype = kwargs.get("dtype") or torch.float32
    to_integers = traits.name == "_to_copy" and not (dtype.is_floating_point or dtype.is_complex)
    # Of all elements, max and its kin give no index. Their backward pass finds it with `eq`.
    selects = traits.name in SELECTIONS and (len(args) > 1 or traits.name not in ("max", "min", "median"))
    if to_integers or selects or traits.name in COMPARISONS | STAIRS | EQUALITIES:
        return [at for at, each in enumerate(args) if isinstance(each, Tensor) and each.is_floating_point()]
    return []
