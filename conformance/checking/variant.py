"""The steps of one forward and backward pass. A check overrides those that it wants done differently.

A repro script holds the very code of the steps that its variant overrides, with the variant's fields filled in.
So a variant is a dataclass, and its steps call neither super() nor anything that needs the rest of the suite.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from conformance.oracle.problem import Problem

Tensors = Mapping[str, Tensor]
Forward = Callable[[Tensors], Mapping[str, Any]]
STEPS = ("lay_out", "prepare", "backward")
_CLASSES: dict[str, type["Variant"]] = {}


@dataclass
class Variant:
    def describe(self) -> str:
        """How this run differs, as in "forward <this> raised"."""
        return ""

    def pose(self, problem: Problem) -> Problem:
        """The problem that this run solves in the place of the profile's own."""
        return problem

    def requires_grad(self, name: str) -> bool:
        return True

    def expects_output(self, name: str) -> bool:
        return True

    def expects_gradient(self, name: str) -> bool:
        return self.requires_grad(name)

    def lay_out(self, name: str, tensor: Tensor) -> Tensor:
        """The tensor that the kernel gets. Not a leaf, so that the kernel may work in place."""
        return tensor.clone()

    def prepare(self, model: nn.Module, inputs: Tensors, leaves: Tensors) -> Forward:
        """Runs outside autocast, and returns what to call inside it."""
        return model

    def backward(self, roots: Sequence[Tensor], upstream: Sequence[Tensor], leaves: Tensors) -> None:
        torch.autograd.backward(roots, upstream)

    def interrupts(self, phase: str) -> bool:
        """Whether another call comes after that phase, before its results are read."""
        return False

    def __init_subclass__(cls) -> None:
        _CLASSES[cls.__name__] = cls

    @staticmethod
    def from_code(code: str | None) -> "Variant":
        kind = _CLASSES.get((code or "").partition("(")[0])
        return eval(code, vars(sys.modules[kind.__module__])) if code and kind else Variant()

    @property
    def code(self) -> str | None:
        """What a failure records of it."""
        return None if type(self) is Variant else repr(self)


@dataclass
class Replaced(Variant):
    """A run that an op's own check asked for."""

    names: list[str]

    def describe(self) -> str:
        return f"with other {' and '.join(self.names)}" if self.names else "called again"
