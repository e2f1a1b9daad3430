"""The ways in which the floors round and disturb values."""

import torch
from torch import Tensor

UNIT_ROUNDOFF = 2.0**-24  # of fp32
LEAST_JITTER = 16  # roundoffs, by which fp32 sums in another order differ


def shake(value: Tensor, roundoffs: float, generator: torch.Generator) -> Tensor:
    """Each element moves on its own, by up to so many of fp32's roundoffs."""
    width = roundoffs * UNIT_ROUNDOFF
    return value * torch.rand(value.shape, generator=generator).mul_(2 * width).add_(1 - width).to(value.device)


def jitter_variance(roundoffs: float) -> float:
    """What `shake` adds to an element's variance, over the element's square."""
    return (roundoffs * UNIT_ROUNDOFF) ** 2 / 3


def within_range(value: Tensor, largest: float) -> Tensor:
    """Finite values stay finite, so that fp32's most negative number stands for that of any dtype."""
    return torch.where(value.isinf(), value, value.clamp(-largest, largest))


def fitted(value: Tensor, dtype: torch.dtype, largest: float | None = None) -> Tensor:
    """A floating-point tensor in `dtype`, where nothing overflows. It may be `value` itself."""
    if not value.is_floating_point():
        return value
    largest = largest or torch.finfo(dtype).max
    fits = largest >= torch.finfo(value.dtype).max or not value.numel() or max(map(abs, value.aminmax())) <= largest
    return (value if fits else within_range(value, largest)).to(dtype)
