"""Drop-ins for F.rms_norm."""

import torch

from ._norms import Fp32UnderAutocast, Norm, RoundsNormed, split_sum
from ._steps import as_if_contiguous, named_after, rounded, widen
from .registry import faulty, sound


def drop_in(steps):
    def rms_norm(input, normalized_shape, weight=None, eps=None):
        if eps is None:
            eps = torch.finfo(torch.promote_types(input.dtype, torch.float32)).eps
        return steps(normalized_shape=normalized_shape, eps=eps)(input, weight, None)

    return named_after(steps, rms_norm)


class RMSNorm(Norm):
    def mean_square(self, x):
        return x.square().mean(1, keepdim=True)

    def moments(self, x):
        return 0.0, self.mean_square(x)

    def input_grad(self, grad, normed, rstd):
        return (grad - normed * self.row_mean(grad * normed)) * rstd


@sound("rms_norm")
@drop_in
class RoundsOnce(RMSNorm):
    """Works in fp32 and rounds once."""


@sound("rms_norm")
@drop_in
class RoundsBeforeWeight(RoundsNormed, RMSNorm):
    """Rounds the normalised input before the weight is applied, as Llama does."""


@sound("rms_norm")
@drop_in
class SplitFp32(Fp32UnderAutocast, RMSNorm):
    """Split reductions, and an fp32 result under autocast."""

    def mean_square(self, x):
        return split_sum(x.square(), 1)[:, None] / x.shape[1]

    def parameter_sum(self, terms):
        return split_sum(terms, 0)


@faulty("rms_norm", "forward", dtype="bf16")
@drop_in
class EpsOutsideRoot(RMSNorm):
    """Adds eps to the root instead of under it."""

    def inverse_std(self, variance):
        return 1 / (variance.sqrt() + self.eps)


@faulty("rms_norm", "forward", dtype="fp16")
@drop_in
class SquaresInHalf(RMSNorm):
    """Squares before widening, which overflows fp16 above 256."""

    def mean_square(self, x):
        return rounded(x.square(), self.dtypes[0]).mean(1, keepdim=True)


@faulty("rms_norm", "forward", dtype="fp16")
@drop_in
class EpsInHalf(RMSNorm):
    """Passes eps in the input's dtype, where 1e-8 is zero in fp16."""

    def inverse_std(self, variance):
        return (variance + rounded(variance.new_tensor(self.eps), self.dtypes[0])).rsqrt()


@faulty("rms_norm", "backward")
@drop_in
class GridLimit(RMSNorm):
    """Leaves rows beyond a grid's 65535 out of the weight's gradient."""

    def parameter_sum(self, terms):
        return terms[:65535].sum(0)


@faulty("rms_norm", "inputs_untouched")
@drop_in
class ReusesUpstreamBuffer(RMSNorm):
    """Writes the input's gradient over the upstream gradient."""

    def load_grad(self, grad):
        self.buffer = grad.contiguous().data
        return widen(grad)

    def backward(self, *tensors):
        dx, *others = super().backward(*tensors)
        self.buffer.copy_(dx)
        return dx, *others


@faulty("rms_norm", "strided")
@drop_in
class IgnoresUpstreamStrides(RMSNorm):
    """Reads the upstream gradient as if it were contiguous."""

    def load_grad(self, grad):
        return widen(as_if_contiguous(grad))


@faulty("rms_norm", "second_backward")
@drop_in
class ScratchesSavedInput(RMSNorm):
    """Uses the saved normalised input as scratch space in backward."""

    def backward(self, grad, normed, *saved):
        grads = super().backward(grad, normed, *saved)
        normed.data.mul_(self.rows(grad))
        return grads


@faulty("rms_norm", "checkpoint")
@drop_in
class UnpacksTwice(RMSNorm):
    """Reads ctx.saved_tensors twice, which non-reentrant checkpointing forbids."""

    def unpack(self, ctx):
        return *ctx.saved_tensors[:2], *ctx.saved_tensors[2:]


@faulty("rms_norm", "forward", dtype="bf16")
@drop_in
class FlushesSmallResults(RMSNorm):
    """Results under a hundredth become zero."""

    def unrows(self, matrix):
        return super().unrows(matrix.where(matrix.abs() >= 0.01 * matrix.square().mean(1, keepdim=True).sqrt(), 0))


@faulty("rms_norm", "forward", dtype="bf16")
@drop_in
class Truncates(RMSNorm):
    """Makes a bf16 result by dropping the lower half of the fp32 one."""

    def forward(self, *tensors):
        y, saved = super().forward(*tensors)
        return (y.view(torch.int32) & -(2**16)).view(y.dtype) if self.dtypes[0] == torch.bfloat16 else y, saved


@faulty("rms_norm", "between_calls")
@drop_in
class StaleWeight(RMSNorm):
    """Widens each weight once and keeps the copy, so that it never sees an optimiser's step."""

    def load(self, tensor):
        if tensor.is_leaf and tensor.requires_grad and tensor.dim() == 1:
            return vars(tensor).setdefault("packed", widen(tensor).clone())
        return widen(tensor)


@faulty("rms_norm", "inputs_untouched")
@drop_in
class ScratchesTransposedInput(RMSNorm):
    """Means to work on a transposed copy, but a transposed input needs no copy and is overwritten."""

    def forward(self, x, *parameters):
        result = super().forward(x, *parameters)
        if x.dim() == 2 and len(x) > 1:
            x.data.T.contiguous().square_()
        return result


@faulty("rms_norm", "forward")
@drop_in
class HalvesAnOddCount(RMSNorm):
    """Adds up its warps' sums by halving their count, which drops some unless that is a power of two."""

    def mean_square(self, x):
        warps = min(x.shape[1], 1024) // 128 if x.shape[1] % 256 == 0 else 1
        kept = torch.arange(x.shape[1], device=x.device) // 128 % warps < 2 ** (warps.bit_length() - 1)
        return super().mean_square(x * kept)


@faulty("rms_norm", "forward")
@drop_in
class OneLargestBlock(RMSNorm):
    """Reads a row in one block, of at most 65,536."""

    def mean_square(self, x):
        return x[:, :65536].square().sum(1, keepdim=True) / x.shape[1]
