"""Number formats: their digits, their range, and how to round to them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from conformance.errors import unknown

if TYPE_CHECKING:
    import torch
    from torch import Tensor


@dataclass(frozen=True)
class NumberFormat:
    name: str
    torch_name: str
    digits: int  # binary ones, with the leading 1
    smallest_normal: float
    largest: float

    @property
    def eps(self) -> float:
        return 2.0 ** (1 - self.digits)

    @property
    def dtype(self) -> torch.dtype:
        import torch

        dtype: torch.dtype = getattr(torch, self.torch_name)
        return dtype

    def round(self, values: Tensor) -> Tensor:
        """To the nearest numbers of this format, in the dtype that they came in. Autograd rounds the gradient too."""
        return values.to(self.dtype).to(values.dtype)

    def spacing(self, values: Tensor) -> Tensor:
        """The gap to the next number at each of the fp64 `values`, subnormals counted."""
        import torch

        exponent_bits = values.abs().clamp_(min=self.smallest_normal).view(torch.int64).bitwise_and_(0x7FF0 << 48)
        return exponent_bits.view(torch.float64).mul_(self.eps)


FP64 = NumberFormat("fp64", "float64", 53, 2.0**-1022, (2 - 2.0**-52) * 2.0**1023)
FP32 = NumberFormat("fp32", "float32", 24, 2.0**-126, (2 - 2.0**-23) * 2.0**127)
FP16 = NumberFormat("fp16", "float16", 11, 2.0**-14, 65504.0)
BF16 = NumberFormat("bf16", "bfloat16", 8, 2.0**-126, (2 - 2.0**-7) * 2.0**127)
FORMATS = {each.name: each for each in (FP64, FP32, FP16, BF16)}
_NAMES = {f"torch.{each.torch_name}": each.name for each in FORMATS.values()}


def dtype_name(dtype: torch.dtype) -> str:
    return _NAMES.get(str(dtype), str(dtype).removeprefix("torch."))


def format_of(dtype: torch.dtype) -> NumberFormat:
    if (name := dtype_name(dtype)) not in FORMATS:
        raise ValueError(unknown("number format", name, FORMATS))
    return FORMATS[name]
