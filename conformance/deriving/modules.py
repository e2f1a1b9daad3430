"""Giving two modules the same parameters, and leaving both as they were."""

import contextlib
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from conformance.borrowing import borrowed
from conformance.deriving.example import BadExampleError


def module_of(function: Any) -> nn.Module | None:
    """The module that `function` is, or is a method of."""
    return next((each for each in (function, getattr(function, "__self__", None)) if isinstance(each, nn.Module)), None)


def state_of(module: nn.Module | None) -> dict[str, Tensor]:
    """Its parameters and its floating-point buffers."""
    every = [*module.named_parameters(), *module.named_buffers()] if module is not None else []
    for name, tensor in every:
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise BadExampleError(f"{name} has no values yet; load the weights, or call a lazy module once, first")
    return {name: tensor for name, tensor in every if isinstance(tensor, nn.Parameter) or tensor.is_floating_point()}


def match_state(reference: Mapping[str, Tensor], kernel: Mapping[str, Tensor]) -> dict[str, str]:
    """The kernel's name for each of the reference's tensors: the same one, or else the next of its shape."""
    found = {name: name for name, tensor in reference.items() if name in kernel and _alike(tensor, kernel[name])}
    for name, tensor in reference.items():
        spare = [other for other in kernel if other not in found.values() and _alike(tensor, kernel[other])]
        by_ending = [other for other in spare if other.endswith(f".{name}") or name.endswith(f".{other}")]
        if name not in found and spare:
            found[name] = (by_ending or spare)[0]
    sides = (("reference", reference, found.keys()), ("kernel", kernel, found.values()))
    for side, tensors, matched in sides:
        for name, tensor in tensors.items():
            if isinstance(tensor, nn.Parameter) and name not in matched:
                shapes = ", ".join(
                    f"{each} {list(t.shape)}" for each, t in (kernel if side == "reference" else reference).items()
                )
                raise BadExampleError(
                    f"the {side}'s parameter {name} {list(tensor.shape)} has no match, by name or by order and shape,"
                    f" among the other module's: {shapes or 'none'}"
                )
    return found


def _alike(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and isinstance(one, nn.Parameter) == isinstance(other, nn.Parameter)


class Loan:
    """A module that holds other tensors than its own, until it is given yet others or the loan is closed."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self._undo = module, contextlib.ExitStack()
        self.own = state_of(module)
        self._holding: dict[str, Tensor] | None = None

    def hold(self, tensors: Mapping[str, Tensor], device: Any) -> None:
        """They stay after the call, since a backward pass may look them up again."""
        if self._holding is not None and all(self._holding.get(name) is each for name, each in tensors.items()):
            return
        self.close()
        stand_ins = {id(self.own[name]): tensor for name, tensor in tensors.items()}

        def stand_in(own: Tensor) -> Tensor:
            return stand_ins[id(own)] if id(own) in stand_ins else own.detach().to(device, copy=True)

        self._undo.enter_context(borrowed(self.module, stand_in, stand_in))
        self._holding = dict(tensors)

    def close(self) -> None:
        self._undo.close()
        self._holding = None
