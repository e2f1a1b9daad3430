"""Random tensors that have the same values on every device."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

HUGE = 2**22  # elements
_POOL_BITS = 16
_COLUMNS = 4093  # a prime, so that no real width lines up with it


def drawn(
    distribution: Callable[..., Tensor],
    shape: Sequence[int],
    device: torch.device,
    generator: torch.Generator | None = None,
) -> Tensor:
    """As `torch.rand` or `torch.randn`. The host draws it, or for a huge one a pool from which the device picks."""
    if (count := math.prod(shape)) < HUGE:
        return distribution(tuple(shape), generator=generator, device="cpu").to(device)
    pool = distribution(2**_POOL_BITS, generator=generator, device="cpu").to(device)
    factors, offsets, keys = (
        torch.randint(-(2**31), 2**31, size, generator=generator, dtype=torch.int32, device="cpu").to(device)
        for size in [(math.ceil(count / _COLUMNS), 1)] * 2 + [(_COLUMNS,)]
    )
    # The high bits of a random linear function, which wraps around, are pairwise independent.
    places = (factors * keys).add_(offsets).bitwise_right_shift_(32 - _POOL_BITS).bitwise_and_(2**_POOL_BITS - 1)
    return pool.index_select(0, places.view(-1)[:count]).view(tuple(shape))
