"""Drop-ins for F.conv1d."""

import torch
import torch.nn.functional as F

from ._convs import Conv, SplitKForward, drop_in
from ._steps import running_sum
from .registry import faulty, sound


@sound("conv1d")
@drop_in
class RoundsOnce(Conv):
    """Multiplies the operands as they came, in fp32, and rounds once."""


@sound("conv1d")
class SplitKModule(SplitKForward, torch.nn.Conv1d):
    """Casts the operands to the autocast dtype, and adds the parts of each product in fp32."""


@faulty("conv1d", "backward", dtype="bf16")
@drop_in
class DepthwiseSumsInHalf(Conv):
    """Its depthwise path keeps the weight's gradient in the weight's dtype between tiles of 128 positions."""

    def weight_grad(self, grad, columns):
        if self.groups == 1 or grad.shape[1] > 1:
            return super().weight_grad(grad, columns)
        return running_sum(map(super().weight_grad, grad.split(128, 2), columns.split(128, 2)), self.dtypes[1])


@faulty("conv1d", "forward")
@drop_in
class TilesLackHalo(Conv):
    """A window that crosses the edge of a tile of 2,048 positions reads zeros beyond it."""

    def columns(self, padded, index):
        beyond = index // 2048 != index[0] // 2048
        return super().columns(F.pad(padded, (0, 1)), index.masked_fill(beyond, -1))


@faulty("conv1d", "backward")
@drop_in
class UnreadTailNotZeroed(Conv):
    """Leaves old values in the gradient of the last positions when the stride stops short of them."""

    def input_grad(self, grad, padded, weight, index):
        dx, end = super().input_grad(grad, padded, weight, index), index[-1, -1] + 1
        dx[..., end:] = padded[..., end:]
        return dx


@faulty("conv1d", "dtype", dtype="bf16+fp32")
@drop_in
class BiasPromotesOutput(Conv):
    """Adds the bias outside the kernel, so that an fp32 bias makes the output fp32."""

    def output_dtype(self):
        return self.autocast or torch.promote_types(self.dtypes[0], self.dtypes[2] or self.dtypes[0])
