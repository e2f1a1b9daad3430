"""A precision, applied to a model's weights and inputs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from conformance.auditing.chance import without_fused_dropout
from conformance.auditing.step import Step
from conformance.borrowing import borrowed
from conformance.spec.precision import Precision


def norms_of(model: nn.Module) -> list[str]:
    """Libraries write their own norms, which share nothing but the word."""
    return [
        name
        for name, module in model.named_modules()
        if any("norm" in kind.__name__.lower() for kind in type(module).__mro__)
        and next(module.children(), None) is None
        and "parametrizations" not in name.split(".")  # weight_norm and spectral_norm
    ]


class Casting:
    def __init__(self, step: Step, precision: Precision) -> None:
        self.step, self.precision = step, precision
        self.autocast = precision.autocast.dtype if precision.autocast else None
        (self.working,) = precision.working
        norms = map(step.model.get_submodule, norms_of(step.model) if precision.fp32_norms else ())
        self._in_fp32 = {id(tensor) for norm in norms for tensor in (*norm.parameters(), *norm.buffers())}

    def input_dtype(self, given: torch.dtype) -> torch.dtype:
        return given if self.autocast and given != torch.float64 else self.precision.inputs.dtype

    def weight(self, original: Tensor) -> Tensor:
        """A copy of one of the user's parameters or buffers."""
        dtype = torch.float32 if id(original) in self._in_fp32 else self.precision.weights.dtype
        return like(original, lambda tensor: tensor.to(dtype, copy=True))

    @contextmanager
    def applied(self) -> Iterator[None]:
        with borrowed(self.step, self.weight, self.weight):
            without_fused_dropout(self.step, self.step.device)
            yield


def like(original: Tensor, convert: Callable[[Tensor], Tensor]) -> Tensor:
    """A new parameter or buffer, converted if it is floating-point."""
    value = convert(original.detach()) if original.is_floating_point() else original.detach().clone()
    if isinstance(original, nn.Parameter):
        value = nn.Parameter(value, original.requires_grad)
    vars(value).update(vars(original))
    return value
