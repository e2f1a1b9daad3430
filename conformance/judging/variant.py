"""The steps of one forward and backward pass. A check overrides those that it wants done differently."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from conformance.judging.subject import Subject

Forward = Callable[[Mapping[str, Tensor]], Mapping[str, Any]]


class Variant:
    description = ""  # how this run differs, as in "forward <description> raised"
    recipe: Mapping[str, Any] = {}  # the same, for the template of a repro script

    def requires_grad(self, name: str) -> bool:
        return True

    def expects_gradient(self, name: str) -> bool:
        return self.requires_grad(name)

    def lay_out(self, name: str, tensor: Tensor) -> Tensor:
        """The tensor that the kernel gets. Not a leaf, so that the kernel may work in place."""
        return tensor.clone()

    def prepare(self, subject: Subject, inputs: Mapping[str, Tensor]) -> Forward:
        """Runs outside autocast, and returns what to call inside it."""
        return subject

    def backward(self, roots: Sequence[Tensor], upstream: Sequence[Tensor], leaves: Mapping[str, Tensor]) -> None:
        torch.autograd.backward(roots, upstream)


class Replaced(Variant):
    """A run that an op's own check asked for."""

    def __init__(self, names: Sequence[str], check: str) -> None:
        self.description = f"with other {' and '.join(names)}" if names else "called again"
        self.recipe = {"own_check": check}
