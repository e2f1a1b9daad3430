"""Near ties in a replay, where either choice is right. oracle/kinks.py has the method."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from conformance.oracle.kinks import Decider, deciders_of, new_deciders, run_as_decided
from conformance.oracle.operators import traits_of
from conformance.torch_compat import TorchDispatchMode


class Ties:
    """The choices of one call. Its methods are the ways in which a replay may make them."""

    DRAWS = 4  # to learn how far rounding moves what they rest on

    def __init__(self) -> None:
        self.deciders: list[Decider] = []
        self._forced = 0

    def noting(self) -> TorchDispatchMode:
        return _Noting(self.deciders)

    def drawing(self) -> TorchDispatchMode:
        return _Following(self.deciders, Decider.drawn_as)

    def forgiving(self, eps: float) -> TorchDispatchMode:
        """Near ties go as in the exact replay."""
        return _Following(self.deciders, functools.partial(_truth_if_near, eps))

    def forcing(self) -> TorchDispatchMode:
        """All choices go as in the exact replay."""
        self._forced = 0
        return _Following(self.deciders, self._force)

    @property
    def all_were_forced(self) -> bool:
        """False if the last forced replay took another course."""
        return self._forced == len(self.deciders)

    def _force(self, decider: Decider, value: Tensor) -> Tensor:
        self._forced += 1
        return decider.truth


class _Noting(TorchDispatchMode):
    """For the exact replay: keeps what each choice rested on."""

    def __init__(self, deciders: list[Decider]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.deciders = deciders

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.deciders += new_deciders(operator, traits_of(operator), list(args), kwargs or {})
        return operator(*args, **(kwargs or {}))


class _Following(TorchDispatchMode):
    """Makes each choice on the values that `decide` gives."""

    def __init__(self, deciders: list[Decider], decide: Callable[[Decider, Tensor], Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._waiting, self._decide = iter(deciders), decide

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs, traits = list(args), kwargs or {}, traits_of(operator)
        if not (found := deciders_of(self._waiting, operator, traits, args, kwargs)):
            return operator(*args, **kwargs)
        decided = {at: self._decide(decider, args[at]) for at, decider in found.items()}
        return run_as_decided(operator, traits, args, kwargs, decided, args[min(found)].dtype)


def _truth_if_near(eps: float, decider: Decider, value: Tensor) -> Tensor:
    """`eps` is for the value's own rounding, which draws lack. A value that they leave alone is a constant."""
    rounding = eps * decider.truth.abs().nan_to_num(0, 0, 0) * (decider.moved > 0)
    is_near = (value - decider.truth).abs() <= decider.reach(even_if_exact=False) + rounding
    return torch.where(is_near, decider.truth, value)
