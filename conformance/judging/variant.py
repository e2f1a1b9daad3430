"""The steps of one forward and backward pass. A check overrides those that it wants done differently."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from conformance.judging.subject import Subject

Forward = Callable[[Mapping[str, Tensor]], Mapping[str, Any]]


class Variant:
    description = ""  # completes "forward raised ..." and "output is wrong ..."

    def requires_grad(self, name: str) -> bool:
        return True

    def lay_out(self, tensor: Tensor) -> Tensor:
        """The tensor that the kernel gets. Not a leaf, so that the kernel may work in place."""
        return tensor.clone()

    def prepare(self, subject: Subject, inputs: Mapping[str, Tensor]) -> Forward:
        """Runs outside autocast, and returns what to call inside it."""
        return subject

    def backward(self, roots: Sequence[Tensor], upstream: Sequence[Tensor], leaves: Mapping[str, Tensor]) -> None:
        torch.autograd.backward(roots, upstream)
