"""A precision, applied to a model's weights and inputs."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from conformance.auditing.nested import tensors_in
from conformance.auditing.seeding import without_fused_dropout
from conformance.auditing.step import Step
from conformance.borrowing import borrowed
from conformance.spec.formats import BF16, FP16, FP32
from conformance.spec.precision import Precision

HALVES = (torch.float16, torch.bfloat16)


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
    """Make it while the step holds the user's own tensors."""

    def __init__(self, step: Step, precision: Precision) -> None:
        self.step, self.precision, self.originals = step, precision, step.stored()
        self.autocast = precision.autocast.dtype if precision.autocast else None
        norms = map(step.model.get_submodule, norms_of(step.model) if precision.fp32_norms else ())
        self._in_fp32 = {id(tensor) for norm in norms for tensor in (*norm.parameters(), *norm.buffers())}
        # The half dtype of most of the weights, if any has one.
        self.half, self.formats = _commonest_half([(precision.weights.dtype, 1)]), precision.working
        if precision.as_is:
            stored = [*self.originals.values(), *tensors_in(step.arguments).values()]
            self.half = _commonest_half((tensor.dtype, tensor.numel()) for tensor in stored)
            in_play = {self.autocast, *(tensor.dtype for tensor in stored)}
            self.formats = tuple(half for half in (BF16, FP16) if half.dtype in in_play) or (FP32,)

    def input_dtype(self, given: torch.dtype) -> torch.dtype:
        is_kept = self.precision.as_is or (self.autocast and given != torch.float64)
        return given if is_kept else self.precision.inputs.dtype

    def dtype_of(self, original: Tensor) -> torch.dtype:
        if self.precision.as_is:
            return original.dtype
        return torch.float32 if id(original) in self._in_fp32 else self.precision.weights.dtype

    def weight(self, original: Tensor) -> Tensor:
        """A copy of one of the user's parameters or buffers."""
        return like(original, lambda tensor: tensor.to(self.dtype_of(original), copy=True))

    def rounded(self) -> dict[str, Tensor]:
        """While it is applied: the originals that lost digits, less those that the model has since written to."""
        return {
            name: original
            for name, now in self.step.stored().items()
            if (original := self.originals.get(name)) is not None
            and now.dtype in HALVES
            and (now.dtype != original.dtype and now.layout == torch.strided)
            and torch.equal(original.to(now.dtype), now)
        }

    @contextmanager
    def applied(self) -> Iterator[None]:
        with borrowed(self.step, self.weight, self.weight):
            without_fused_dropout(self.step, self.step.device)
            yield


def _commonest_half(sizes: Iterable[tuple[torch.dtype, int]]) -> torch.dtype | None:
    counts: Counter[torch.dtype] = Counter()
    for dtype, size in sizes:
        counts[dtype] += size
    return next((dtype for dtype, _ in counts.most_common() if dtype in HALVES), None)


def like(original: Tensor, convert: Callable[[Tensor], Tensor]) -> Tensor:
    """A new parameter or buffer, converted if it is floating-point."""
    value = convert(original.detach()) if original.is_floating_point() else original.detach().clone()
    if isinstance(original, nn.Parameter):
        value = nn.Parameter(value, original.requires_grad)
    vars(value).update(vars(original))
    return value
