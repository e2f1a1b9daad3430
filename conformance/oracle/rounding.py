"""The ways in which the floors round and disturb values."""

import torch
from torch import Tensor

from conformance.oracle.random_tensors import drawn

UNIT_ROUNDOFF = 2.0**-24  # of fp32


def shake(value: Tensor, roundoffs: float, generator: torch.Generator) -> Tensor:
    """Each element moves on its own, by up to so many of fp32's roundoffs."""
    width = roundoffs * UNIT_ROUNDOFF
    return value * drawn(torch.rand, value.shape, value.device, generator).mul_(2 * width).add_(1 - width)


def jitter_variance(roundoffs: float) -> float:
    """What `shake` adds to an element's variance, over the element's square."""
    return (roundoffs * UNIT_ROUNDOFF) ** 2 / 3


def within_range(value: Tensor, largest: float) -> Tensor:
    """Finite values stay finite, so that fp32's most negative number stands for that of any dtype."""
    return torch.where(value.isinf(), value, value.clamp(-largest, largest))


def takes_any_dtype(tensor: Tensor) -> bool:
    """Integers and a quantiser's codes keep theirs."""
    return tensor.is_floating_point() and tensor.itemsize > 1


def fitted(value: Tensor, dtype: torch.dtype, largest: float | None = None) -> Tensor:
    """A floating-point tensor in `dtype`, where nothing overflows. It may be `value` itself."""
    if not takes_any_dtype(value):
        return value
    largest = largest or torch.finfo(dtype).max
    fits = largest >= torch.finfo(value.dtype).max or not value.numel() or max(map(abs, value.aminmax())) <= largest
    return (value if fits else within_range(value, largest)).to(dtype)


def round_on_grid_(value: Tensor, digits: int, grid: float, *, fp16_subnormals: bool = False, noise: int = 1) -> Tensor:
    """In place, keep so many binary digits of fp32 `value` × `grid`, which is at most 1. Nothing overflows.

    Its last bits stay too, as a `noise` of up to so many of fp32's spacings, a power of two.
    """
    dropped = 24 - digits
    bits = value.mul_(grid).view(torch.int32)
    if grid == 1:  # the real grid has many ties, which go to the even neighbour
        bits.add_((bits >> dropped).bitwise_and_(1).sub_(1))
    bits.add_(1 << (dropped - 1)).bitwise_and_(-1 << dropped | noise - 1)
    if fp16_subnormals:
        value.add_(0.75).sub_(0.75)  # near 0.75, fp32's numbers are as far apart as fp16's subnormals
    return value.div_(grid)
