"""Kernels that add a residual, and return the sum's RMS norm along with the sum."""

import torch

from ._norms import Norm, RoundsNormed, split_sum
from ._steps import named_after, rounded, running_sum
from .registry import faulty, sound


def drop_in(steps):
    def add_rms_norm(input, residual, weight, eps):
        both = steps(normalized_shape=input.shape[-1:], eps=eps)(input, residual, weight)
        return both[0].clone(), both[1].clone()

    return named_after(steps, add_rms_norm)


class AddRmsNorm(Norm):
    """Its output is the two results, stacked."""

    def add(self, x, residual):
        return x + residual

    def moments(self, x):
        return 0.0, self.row_mean(x.square())

    def forward(self, x, residual, weight):
        total = self.add(x, residual)
        y, saved = super().forward(total, weight, None)
        return torch.stack([y, total]), saved

    def input_grad(self, grad, normed, rstd):
        return (grad - normed * self.row_mean(grad * normed)) * rstd

    def backward(self, grads, *saved):
        dtotal, dweight, _ = super().backward(grads[0], *saved)
        return dtotal + grads[1], dtotal + grads[1], dweight


@sound("add_rms_norm")
@drop_in
class RoundsOnce(AddRmsNorm):
    """Normalises the fp32 sum, as flash-attention does."""


@sound("add_rms_norm")
@drop_in
class RoundsSum(RoundsNormed, AddRmsNorm):
    """Rounds the sum and the normalised sum, as vLLM does, and adds the weight's gradient in parts."""

    def add(self, x, residual):
        return rounded(x + residual, self.dtypes[0])

    def parameter_sum(self, terms):
        return split_sum(terms, 0)


@faulty("add_rms_norm", "forward", dtype="fp16")
@drop_in
class SquaresInHalf(AddRmsNorm):
    """Squares the sum in the input's dtype, which overflows on an outlier in the residual stream."""

    def moments(self, x):
        return 0.0, self.row_mean(rounded(x.square(), self.dtypes[0]))


@faulty("add_rms_norm", "forward")
@drop_in
class EpsAsFloor(AddRmsNorm):
    """Takes the larger of the mean square and eps instead of their sum, which shows on faint rows."""

    def inverse_std(self, variance):
        return variance.clamp(min=self.eps).rsqrt()


@faulty("add_rms_norm", "backward", dtype="bf16+fp32")
@drop_in
class WeightGradInHalf(AddRmsNorm):
    """Adds the blocks of 256 rows of the weight's gradient in the input's dtype."""

    def parameter_sum(self, terms):
        if len(terms) <= 256:
            return terms.sum(0)
        return running_sum((block.sum(0) for block in terms.split(256)), self.dtypes[0])


@faulty("add_rms_norm", "frozen")
@drop_in
class ResidualFollowsInput(AddRmsNorm):
    """With the input frozen it skips the norm's backward, so the residual gets only the sum's gradient."""

    def __call__(self, x, residual, weight):
        self.skips = not x.requires_grad
        return super().__call__(x, residual, weight)

    def input_grad(self, grad, normed, rstd):
        return torch.zeros_like(grad) if self.skips else super().input_grad(grad, normed, rstd)
