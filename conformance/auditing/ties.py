"""Near ties in a replay, where either choice is right. oracle/kinks.py has the method."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from conformance.oracle.kinks import Decider, deciders_of, new_deciders, run_as_decided
from conformance.oracle.operators import traits_of
from conformance.torch_compat import TorchDispatchMode


class Noting(TorchDispatchMode):
    """For the exact replay: keeps what each choice rested on."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.deciders: list[Decider] = []

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.deciders += new_deciders(operator, traits_of(operator), list(args), kwargs or {})
        return operator(*args, **(kwargs or {}))


class Following(TorchDispatchMode):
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


def truth_if_near(eps: float, decider: Decider, value: Tensor) -> Tensor:
    """`eps` is for the value's own rounding, which draws lack. A value that they leave alone is a constant."""
    rounding = eps * decider.truth.abs().nan_to_num(0, 0, 0) * (decider.moved > 0)
    is_near = (value - decider.truth).abs() <= decider.reach(even_if_exact=False) + rounding
    return torch.where(is_near, decider.truth, value)
