"""Errors and floors as sums over whole tensors. An audit cannot afford one for each element of every weight."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from conformance.oracle.rounding import UNIT_ROUNDOFF, jitter_variance
from conformance.spec import policy
from conformance.spec.formats import FP16, NumberFormat

MASKED = -6e4  # a mask's fill is at most this, however a dtype spells it
_LARGEST_SCORE = 128  # that a fill may have been added to
_MEAN_SPACING = 0.736  # the root mean square of ulp(x) / (eps × x), over mantissas that are uniform in their logarithm
_CHUNK = 2**18  # elements, which then stay in the processor's cache


def squares(got: Tensor, expected: Tensor, scale: float = 1) -> tuple[float, float]:
    """The sums of squares of `got / scale - expected` and of `expected`. The first is inf on a wrong inf or NaN."""
    if got.shape != expected.shape:
        return math.inf, 0.0
    got, expected = (each.detach().to_dense().reshape(-1) for each in (got, expected))
    wide = torch.promote_types(expected.dtype, torch.float32)
    step = _CHUNK if got.is_cpu else 2**26
    error = norm = 0.0
    for one, other in zip(got.split(step), expected.split(step), strict=True):
        one, other = one.to(wide), other.to(wide)
        miss = torch.sub(other, one, alpha=1 / scale)
        sums = torch.stack([miss.dot(miss), other.dot(other)]).tolist()
        if not (sums[0] < math.inf and sums[1] < MASKED**2) or 0 < sums[1] < 1e-25:
            sums = _careful_squares(one.cpu().double() / scale, other.cpu().double())  # MPS has no fp64
        error, norm = error + sums[0], norm + sums[1]
    return error, norm


def _careful_squares(got: Tensor, expected: Tensor) -> list[float]:
    counted = expected.isfinite() & ~(is_fill(expected) & (got <= MASKED))
    error = (got - expected)[counted].square().sum().item()
    return [error if math.isfinite(error) else math.inf, expected[counted].square().sum().item()]


def is_fill(values: Tensor) -> Tensor:
    """Where a mask has hidden an element, with a huge negative number or with fp16's. -80000 is an ordinary value."""
    return (values.float() <= -1e8) | ((values.float() + FP16.largest).abs() <= _LARGEST_SCORE)


def relative(pairs: Iterable[tuple[float, float]]) -> float:
    """Of some tensors taken together, from their `squares`."""
    error, norm = map(sum, zip((0.0, 0.0), *pairs, strict=True))
    return math.sqrt(error / norm) if norm and error else math.inf if error else 0.0


def one_rounding(expected: Tensor, norm: float, working: NumberFormat) -> float:
    """The sum of the terms that the screen gives each element of `expected`, from their `norm`."""
    may_be_subnormal = int(expected.detach().to_dense().count_nonzero()) if working == FP16 else expected.numel()
    spacings = (
        norm * (_MEAN_SPACING * working.eps) ** 2 + may_be_subnormal * (working.smallest_normal * working.eps) ** 2
    )
    return spacings / 12 + norm * jitter_variance(policy.FP32_JITTER)


def rounding_as_jitter(working: NumberFormat) -> float:
    """The roundoffs at which `shake` costs what rounding does. Real rounding would leave equal elements equal."""
    return max(policy.FP32_JITTER, _MEAN_SPACING * working.eps / 2 / UNIT_ROUNDOFF)


def largest(tensor: Tensor) -> float:
    """Among the finite values that are no mask's fill."""
    if not tensor.numel():
        return 0.0
    least, most = (each.item() for each in tensor.detach().to_dense().aminmax())
    if least > MASKED and most < FP16.largest:
        return float(max(abs(least), abs(most)))
    values = tensor.detach().to_dense()
    counted = values.isfinite() & ~is_fill(values) & (values != torch.finfo(values.dtype).max)
    return float(values.where(counted, 0).abs().max())
