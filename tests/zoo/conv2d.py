"""Drop-ins for F.conv2d."""

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from ._convs import Conv, SplitKForward, drop_in
from ._steps import as_if_contiguous, rounded, widen
from .registry import faulty, sound


@sound("conv2d")
@drop_in
class RoundsOnce(Conv):
    """Multiplies the operands as they came, in fp32, and rounds once."""


@sound("conv2d")
class SplitKModule(SplitKForward, torch.nn.Conv2d):
    """Casts the operands to the autocast dtype, and adds the parts of each product in fp32."""


@faulty("conv2d", "forward")
@drop_in
class RightPaddingLeaks(Conv):
    """Checks only the flat offset on the right, so that the padding there holds the start of the next row."""

    def pad(self, x):
        padded, width = super().pad(x), min(self.padding, x.shape[3])
        top, right = self.padding, self.padding + x.shape[3]
        padded[..., top : top + x.shape[2] - 1, right : right + width] = x[..., 1:, :width]
        return padded


@faulty("conv2d", "backward", dtype="fp16+fp32")
@drop_in
class BiasPartialsInHalf(Conv):
    """Stores the bias gradient's partial sums, of 4,096 pixels each, in the output's dtype."""

    def bias_grad(self, grad):
        if grad.shape[2] <= 4096:
            return super().bias_grad(grad)
        return sum(rounded(part, self.output_dtype()) for part in map(super().bias_grad, grad.split(4096, 2)))


@faulty("conv2d", "strided")
@drop_in
class WeightStridesIgnored(Conv):
    """Respects the input's strides, but reads a channels-last or sliced weight as if it were contiguous."""

    def __call__(self, x, weight, bias):
        self.weight = weight
        return super().__call__(x, weight, bias)

    def load(self, tensor):
        return widen(as_if_contiguous(tensor) if tensor is self.weight else tensor)


@faulty("conv2d", "between_calls")
@drop_in
class StalePackedWeight(Conv):
    """Packs each weight once, and so misses an update in place."""

    packed = WeakTensorKeyDictionary()

    def __call__(self, x, weight, bias):
        self.weight = self.packed.setdefault(weight, widen(weight.detach()).clone())
        return super().__call__(x, weight, bias)

    def filters(self, weight):
        return super().filters(self.weight)
