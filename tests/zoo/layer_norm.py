"""Drop-ins for F.layer_norm and nn.LayerNorm."""

import torch
from torch import nn

from ._norms import Fp32UnderAutocast, Norm, RoundsNormed, Welford, split_sum
from ._steps import as_if_contiguous, named_after, rank, rounded, widen
from .registry import faulty, sound


def drop_in(steps):
    def layer_norm(input, normalized_shape, weight=None, bias=None, eps=1e-5):
        return steps(normalized_shape=normalized_shape, eps=eps)(input, weight, bias)

    return named_after(steps, layer_norm)


@sound("layer_norm")
@drop_in
class WelfordFp32(Welford, Fp32UnderAutocast, Norm):
    """Welford's moments, split parameter sums, and an fp32 result under autocast."""

    def parameter_sum(self, terms):
        return split_sum(terms, 0)


@sound("layer_norm")
@drop_in
class RoundsBeforeAffine(RoundsNormed, Norm):
    """Stores the normalised input in the input's dtype."""


@sound("layer_norm")
class TwoPassModule(nn.LayerNorm):
    """A module that takes two passes in fp32 and rounds once."""

    def forward(self, input):
        return Norm(normalized_shape=self.normalized_shape, eps=self.eps)(input, self.weight, self.bias)


@faulty("layer_norm", "runs", dtype="fp16+fp32", autocast="fp16")
@drop_in
class RefusesMixedDtypes(Norm):
    """Has no kernel for parameters in another dtype than the input's, even under autocast."""

    def forward(self, x, weight, bias):
        if weight is not None and self.dtypes[1] != self.dtypes[0]:
            raise RuntimeError(f"expected scalar type {self.dtypes[0]} but found {self.dtypes[1]}")
        return super().forward(x, weight, bias)


@faulty("layer_norm", "dtype", dtype="bf16+fp32")
@drop_in
class OutputInWeightDtype(Norm):
    """Allocates the output in the weight's dtype."""

    def output_dtype(self):
        return self.dtypes[1] or self.dtypes[0]


@faulty("layer_norm", "forward")
@drop_in
class OnePassVariance(Norm):
    """Takes the variance as E[x²] - E[x]², which cancels when the mean is large."""

    def moments(self, x):
        mean = x.mean(1, keepdim=True)
        return mean, (x.square().mean(1, keepdim=True) - mean.square()).clamp(min=0)


@faulty("layer_norm", "forward", dtype="bf16")
@drop_in
class UnbiasedVariance(Norm):
    """Divides the sum of squares by n - 1."""

    def moments(self, x):
        mean, variance = super().moments(x)
        return mean, variance * x.shape[1] / max(x.shape[1] - 1, 1)


@faulty("layer_norm", "backward", dtype="bf16")
@drop_in
class HalfParameterSums(Norm):
    """Adds each block of 32 rows to parameter gradients that are held in the input's dtype."""

    def parameter_sum(self, terms):
        total = torch.zeros_like(terms[0])
        for block in terms.split(32):
            total = rounded(total + block.sum(0), self.dtypes[0])
        return total


@faulty("layer_norm", "grad_dtype", dtype="bf16+fp32")
@drop_in
class GradsInInputDtype(Norm):
    """Returns the parameters' gradients in the input's dtype."""

    def store_grads(self, grads, needed):
        return [g.to(self.dtypes[0]) if need else None for g, need in zip(grads, needed, strict=True)]


@faulty("layer_norm", "ranks", world_size=2)
@drop_in
class NoDeviceGuard(Norm):
    """Launches its parameter reduction on device 0, so that other ranks read back a zeroed buffer."""

    def parameter_sum(self, terms):
        total = super().parameter_sum(terms)
        return torch.zeros_like(total) if rank() else total


@faulty("layer_norm", "strided")
@drop_in
class IgnoresInputStrides(Norm):
    """Reads its inputs as if they were contiguous."""

    def load(self, tensor):
        return widen(as_if_contiguous(tensor))


@faulty("layer_norm", "loss_scale", dtype="fp16")
@drop_in
class HalfRowSums(Norm):
    """Stores backward's row sums in the input's dtype before dividing, which overflows under a loss scale."""

    def row_mean(self, terms):
        return rounded(terms.sum(1, keepdim=True), self.dtypes[0]) / terms.shape[1]


@faulty("layer_norm", "frozen")
@drop_in
class BiasFollowsWeight(Norm):
    """Skips both parameter gradients when the weight needs none."""

    def store_grads(self, grads, needed):
        x, weight, bias = needed
        return super().store_grads(grads, (x, weight, bias and (weight or self.dtypes[1] is None)))
