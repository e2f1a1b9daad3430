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

    def nearest(self, values: Tensor) -> Tensor:
        """As `round`, for a format that torch need not have. Ties go to even, and what is too large saturates."""
        wide = values.double().clamp(-self.largest, self.largest)
        gap = self.spacing(wide)
        return (wide / gap).round_().mul_(gap).to(values.dtype)

    def spacing(self, values: Tensor) -> Tensor:
        """The gap to the next number at each of the fp64 `values`, subnormals counted."""
        import torch

        exponent_bits = values.abs().clamp_(min=self.smallest_normal).view(torch.int64).bitwise_and_(0x7FF0 << 48)
        return exponent_bits.view(torch.float64).mul_(self.eps)


FP64 = NumberFormat("fp64", "float64", 53, 2.0**-1022, (2 - 2.0**-52) * 2.0**1023)
FP32 = NumberFormat("fp32", "float32", 24, 2.0**-126, (2 - 2.0**-23) * 2.0**127)
FP16 = NumberFormat("fp16", "float16", 11, 2.0**-14, 65504.0)
BF16 = NumberFormat("bf16", "bfloat16", 8, 2.0**-126, (2 - 2.0**-7) * 2.0**127)
E4M3 = NumberFormat("float8_e4m3fn", "float8_e4m3fn", 4, 2.0**-6, 448.0)
E5M2 = NumberFormat("float8_e5m2", "float8_e5m2", 3, 2.0**-14, 57344.0)
FLOAT8 = (
    E4M3,
    E5M2,
    NumberFormat("float8_e4m3fnuz", "float8_e4m3fnuz", 4, 2.0**-7, 240.0),
    NumberFormat("float8_e5m2fnuz", "float8_e5m2fnuz", 3, 2.0**-15, 57344.0),
)
E8M0 = NumberFormat("float8_e8m0fnu", "float8_e8m0fnu", 1, 2.0**-127, 2.0**127)  # a scale: no sign, and no zero
FORMATS = {each.name: each for each in (FP64, FP32, FP16, BF16, *FLOAT8, E8M0)}
# No tensor holds these two.
TF32 = NumberFormat("tf32", "", 11, 2.0**-126, (2 - 2.0**-10) * 2.0**127)
E2M1 = NumberFormat("e2m1", "", 2, 1.0, 6.0)
# The formats in which a kernel may round the operands of its matrix products, with that of their elements.
PRODUCTS = {"tf32": TF32, "fp8": E4M3, "mxfp8": E4M3, "mxfp4": E2M1, "nvfp4": E2M1}
PACKED_BITS = 2**28  # larger integers are taken for such, and not for indices
_NAMES = {f"torch.{each.torch_name}": each.name for each in FORMATS.values()}


def dtype_name(dtype: torch.dtype) -> str:
    return _NAMES.get(str(dtype), str(dtype).removeprefix("torch."))


def is_narrow(dtype: torch.dtype) -> bool:
    """Whether it is a float of one byte, whose values are a quantiser's codes."""
    return dtype.is_floating_point and dtype.itemsize == 1


def format_of(dtype: torch.dtype) -> NumberFormat:
    if (name := dtype_name(dtype)) not in FORMATS:
        raise ValueError(unknown("number format", name, FORMATS))
    return FORMATS[name]
