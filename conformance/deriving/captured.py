"""Weights that a function closes over. They cannot be swapped for operands, but their gradients can be compared."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from conformance.deriving.trees import tensors_in


def finder_of_captured(operands: Iterable[Tensor]) -> Callable[[Iterable[Any]], list[Tensor]]:
    """From a call's results to the other leaves behind them. Make it before the call, which may work in place."""
    operands = list(operands)
    seen: set[Any] = {each.grad_fn for each in operands}

    def find(results: Iterable[Any]) -> list[Tensor]:
        found = []
        pending: list[Any] = [each.grad_fn for each in results if isinstance(each, Tensor)]
        while pending:
            if (node := pending.pop()) is not None and node not in seen:
                seen.add(node)
                pending += [earlier for earlier, _ in node.next_functions]
                found.append(getattr(node, "variable", None))
        return [leaf for leaf in found if leaf is not None and not any(leaf is each for each in operands)]

    return find


def names_in_closure(function: Any) -> dict[Tensor, str]:
    """The tensors that it can be seen to close over, as its code names them."""
    captured: dict[str, Any] = {}
    if isinstance(function, functools.partial):
        captured = dict(function.keywords)
    elif inspect.isfunction(function):
        with contextlib.suppress(ValueError):  # a cell that is still empty
            closure = inspect.getclosurevars(function)
            captured = {**closure.globals, **closure.nonlocals}
    return {each: path for name, value in captured.items() for path, each in tensors_in(value, name).items()}


class Gradients:
    """Hands what a kernel's backward pass gives its own leaves to the operands that they stand for."""

    def __init__(self, operand_for: Callable[[Tensor], str | None]) -> None:
        self._operand_for, self._undo = operand_for, contextlib.ExitStack()
        self._watched: set[Tensor] = set()
        self.operands: Mapping[str, Tensor] = {}  # those of the call whose backward pass comes next

    def watch(self, leaves: Iterable[Tensor]) -> None:
        """The gradients that they have are the caller's, and are put back at the end."""
        for leaf in (each for each in leaves if each not in self._watched):
            self._watched.add(leaf)
            self._undo.callback(setattr, leaf, "grad", leaf.grad)
            leaf.grad = None
            if name := self._operand_for(leaf):
                self._undo.callback(
                    leaf.register_post_accumulate_grad_hook(functools.partial(self._pass_on, name)).remove
                )

    def close(self) -> None:
        self._undo.close()
        self._watched, self.operands = set(), {}

    def _pass_on(self, name: str, leaf: Tensor) -> None:
        gradient, leaf.grad, operand = leaf.grad, None, self.operands[name]
        if gradient is not None and operand.requires_grad:
            torch.autograd.backward(operand, gradient.to(operand.device, operand.dtype))
