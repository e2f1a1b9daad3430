"""Matrix products whose operands are rounded to a narrow format, with that format's own scaling."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from conformance.oracle.operators import PRODUCT_OPERANDS, traits_of
from conformance.spec.formats import E2M1, E4M3, E5M2, PRODUCTS, TF32, NumberFormat
from conformance.torch_compat import TorchDispatchMode, in_backward

_LEAST_SCALE = 2.0**-127


def tf32(values: Tensor, element: NumberFormat = TF32) -> Tensor:
    return element.nearest(values).where(values.isfinite(), values)


def fp8(values: Tensor, element: NumberFormat = E4M3) -> Tensor:
    """One scale for the whole tensor. A kernel with finer scales errs less."""
    scale = (values.abs().max() / element.largest).clamp(min=_LEAST_SCALE)
    return element.nearest(values / scale) * scale


def mx(values: Tensor, element: NumberFormat = E4M3) -> Tensor:
    """As the OCP's microscaling specification has it: a power of two for each 32, under which the largest saturate."""

    def rounded(blocks: Tensor, largest: Tensor) -> Tensor:
        scale = (
            (largest.double().log2().floor() - math.floor(math.log2(element.largest))).exp2().clamp(min=_LEAST_SCALE)
        )
        return (element.nearest(blocks / scale) * scale).to(blocks.dtype)

    return _in_blocks(values, 32, rounded)


def nvfp4(values: Tensor, element: NumberFormat = E2M1) -> Tensor:
    """A scale in e4m3 for each 16, times one in fp32 for the whole tensor."""
    whole = (values.abs().max().double() / (element.largest * E4M3.largest)).clamp(min=_LEAST_SCALE)

    def rounded(blocks: Tensor, largest: Tensor) -> Tensor:
        scale = whole * E4M3.nearest((largest.double() / element.largest / whole).clamp(min=E4M3.smallest_normal))
        return (element.nearest(blocks / scale) * scale).to(blocks.dtype)

    return _in_blocks(values, 16, rounded)


def _in_blocks(values: Tensor, size: int, rounded: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Along the last dimension."""
    length = values.shape[-1]
    blocks = torch.nn.functional.pad(values, (0, -length % size)).reshape(*values.shape[:-1], -1, size)
    return rounded(blocks, blocks.abs().amax(-1, keepdim=True)).flatten(-2)[..., :length]


_ROUNDINGS = {"tf32": tf32, "fp8": fp8, "mxfp8": mx, "mxfp4": mx, "nvfp4": nvfp4}


class NarrowProducts(TorchDispatchMode):
    """One imagined sound kernel's products. Beneath a `Widening`, it gets the values that that holds."""

    def __init__(self, products: str, seed: int, number: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._products = products
        # As in the other floors, the first draw keeps the real grid, and the others shift it.
        self._grid = (
            2 ** -torch.rand((), generator=torch.Generator().manual_seed(seed + number)).item() if number else 1.0
        )
        # Tensor cores cut off the digits that TF32 lacks, unless the kernel has rounded them away.
        self._truncates = products == "tf32" and number % 2 == 1

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args = list(args)
        for at, dim in PRODUCT_OPERANDS.get(traits_of(operator).name, {}).items():
            if args[at].is_floating_point() and args[at].numel():
                args[at] = self._rounded(args[at].movedim(dim, -1)).movedim(-1, dim)
        return operator(*args, **(kwargs or {}))

    def _rounded(self, operand: Tensor) -> Tensor:
        element, values = PRODUCTS[self._products], operand * self._grid
        # With one scale for a whole tensor, the usual recipe gives up a digit of the gradients for range.
        if self._products == "fp8" and in_backward():
            element = E5M2
        if self._truncates:
            values = values - values.sign() * TF32.spacing(values.double()).to(values.dtype) / 2
        return _ROUNDINGS[self._products](values, element) / self._grid
