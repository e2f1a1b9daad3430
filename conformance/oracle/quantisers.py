"""Results that are a quantiser's codes and scales. They are right if they decode to the right values."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from conformance.oracle.compare import Element, Error
from conformance.oracle.reference import Outline
from conformance.spec.budget import Bound


def codes_and_scales(outlines: Mapping[str, Outline]) -> tuple[str | None, list[str]]:
    """The largest result that has one byte an element, and the smaller ones beside it."""
    sizes = {name: each.shape.numel() for name, each in outlines.items() if each.dtype != torch.bool}
    codes = max((name for name in sizes if outlines[name].dtype.itemsize == 1), key=sizes.__getitem__, default=None)
    return codes, [name for name in sizes if codes and 0 < sizes[name] < sizes[codes]]


def settled(scale: Tensor, true_scale: Tensor, codes: Tensor, true_codes: Tensor) -> Tensor:
    """A block of zeros may have any scale that can be divided by, so it is given the true one."""
    if codes.numel() % scale.numel() or scale.shape[:-1] != codes.shape[: max(0, scale.dim() - 1)]:
        return scale
    is_zero = (codes.to(true_codes) == 0) & (true_codes == 0)
    values = scale.to(true_scale)
    is_valid = (values > 0) & values.isfinite() if scale.is_floating_point() else values != 255  # e8m0's NaN
    is_idle = is_zero.reshape(*scale.shape, -1).all(-1) & is_valid
    return true_scale.where(is_idle, values).to(scale.dtype) if is_idle.any() else scale


def zero_scale(scale: Tensor, truth: Tensor) -> Error | None:
    """However small the true one is, the next kernel divides by it."""
    is_lost = (scale.to(truth) == 0) & (truth.to(scale.dtype).to(truth) > 0)
    if not (scale.is_floating_point() and is_lost.any() and (truth > 0).all()):
        return None
    at = int(is_lost.flatten().int().argmax())
    worst = Element(0.0, truth.flatten()[at].item(), is_lost.nonzero()[0].tolist())
    bound = Bound(worst.expected / 2, (at, at + 1))
    return Error(math.inf, math.inf, 1.0, worst.expected, worst, bound=bound, size=scale.numel())
