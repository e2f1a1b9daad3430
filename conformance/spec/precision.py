"""The precision setting of a cell, an audit or a training."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass

from conformance.spec.formats import BF16, FORMATS, FP16, FP32, NumberFormat


@dataclass(frozen=True)
class Precision:
    inputs: NumberFormat = FP32  # the A of a cell's A+B
    weights: NumberFormat = FP32  # its B
    autocast: NumberFormat | None = None
    products: str | None = None  # the format of its matrix products' operands, if that is a narrower one
    fp32_norms: bool = False  # a model's norms keep fp32 weights
    as_is: bool = False  # a model's weights and inputs keep the dtypes that they have
    master_weights: bool = False  # the optimiser updates fp32 copies

    @classmethod
    def named(cls, dtype: str, autocast: str = "off") -> Precision:
        """From a cell's spelling, such as bf16+fp32."""
        inputs, _, weights = dtype.partition("+")
        return cls(FORMATS[inputs], FORMATS[weights or inputs], None if autocast == "off" else FORMATS[autocast])

    @property
    def mixed(self) -> bool:
        return self.inputs != self.weights

    @property
    def working(self) -> tuple[NumberFormat, ...]:
        """The coarsest formats in play. With both halves, bf16 limits the digits and fp16 the range."""
        in_play = (self.inputs, self.weights, self.autocast)
        return tuple(half for half in (BF16, FP16) if half in in_play) or (FP32,)

    def autocasting(self, device: str) -> contextlib.AbstractContextManager[object]:
        import torch

        return torch.autocast(device, self.autocast.dtype) if self.autocast else contextlib.nullcontext()


# The ways of running a whole model, by the names that `audit` and `train` give them.
NAMED = {
    "fp32": Precision(),
    **{f"autocast-{half.name}": Precision(autocast=half) for half in (FP16, BF16)},
    **{half.name: Precision(half, half) for half in (FP16, BF16)},
    **{f"{half.name}-fp32-norms": Precision(half, half, fp32_norms=True) for half in (FP16, BF16)},
    "as-is": Precision(as_is=True),
    **{f"as-is-autocast-{half.name}": Precision(autocast=half, as_is=True) for half in (FP16, BF16)},
}
DEFAULT_RECIPE = "autocast-bf16"
