"""Drop-ins for nn.BatchNorm1d."""

from torch import nn

from ._norms import Norm, RoundsNormed, Welford, split_sum
from ._steps import named_after, rank, rounded, widen
from .registry import faulty, sound


def drop_in(steps):
    class BatchNorm1d(nn.BatchNorm1d):
        def forward(self, input):
            self._check_input_dim(input)
            return steps(module=self, eps=self.eps)(input, self.weight, self.bias)

    return named_after(steps, BatchNorm1d)


class BatchNorm(Norm):
    """A row is a channel."""

    def rows(self, tensor):
        return tensor.transpose(0, 1).reshape(tensor.shape[1], -1).contiguous()

    def unrows(self, matrix):
        batch, channels, *length = self.shape
        return matrix.reshape(channels, batch, *length).transpose(0, 1).contiguous()

    def parameter(self, tensor):
        return tensor[:, None]

    def parameter_sum(self, terms):
        return terms.sum(1)

    def uses_batch(self):
        return self.module.training or self.module.running_mean is None

    def normalise(self, x):
        module, count = self.module, x.shape[1]
        self.from_batch = self.uses_batch()
        if self.from_batch:
            if count == 1:
                raise ValueError("Expected more than 1 value per channel when training")
            mean, variance = self.moments(x)
            if module.training and module.track_running_stats:
                self.track(mean[:, 0], self.unbiased(variance[:, 0], count))
        else:
            mean, variance = widen(module.running_mean)[:, None], widen(module.running_var)[:, None]
        rstd = self.inverse_std(variance)
        return (x - mean) * rstd, rstd

    def unbiased(self, variance, count):
        return variance * (count / (count - 1))

    def track(self, mean, variance):
        module = self.module
        module.num_batches_tracked += 1
        momentum = 1 / module.num_batches_tracked.item() if module.momentum is None else module.momentum
        self.blend(module.running_mean, mean, momentum)
        self.blend(module.running_var, variance, momentum)

    def blend(self, running, batch, momentum):
        running.copy_((1 - momentum) * widen(running) + momentum * batch)

    def input_grad(self, grad, normed, rstd):
        return super().input_grad(grad, normed, rstd) if self.from_batch else grad * rstd


@sound("batch_norm")
@drop_in
class TwoPass(BatchNorm):
    """Takes two passes in fp32 and rounds once."""


@sound("batch_norm")
@drop_in
class WelfordSplit(Welford, BatchNorm):
    """Welford's moments, and split sums in backward."""

    def parameter_sum(self, terms):
        return split_sum(terms, 1)

    def row_mean(self, terms):
        return split_sum(terms, 1)[:, None] / terms.shape[1]


@sound("batch_norm")
@drop_in
class RoundsBeforeAffine(RoundsNormed, BatchNorm):
    """Stores the normalised input in the input's dtype."""


@faulty("batch_norm", "forward")
@drop_in
class BiasedRunningVariance(BatchNorm):
    """Tracks the biased variance."""

    def unbiased(self, variance, count):
        return variance


@faulty("batch_norm", "forward", dtype="bf16+fp32")
@drop_in
class RoundedMean(BatchNorm):
    """Stores the batch mean in the input's dtype."""

    def moments(self, x):
        mean, variance = super().moments(x)
        return rounded(mean, self.dtypes[0]), variance


@faulty("batch_norm", "forward")
@drop_in
class FixedMomentum(BatchNorm):
    """Never passes its momentum on, so that the default of 0.1 always applies."""

    def blend(self, running, batch, momentum):
        super().blend(running, batch, 0.1)


@faulty("batch_norm", "backward")
@drop_in
class TrainingBackwardInEval(BatchNorm):
    """Differentiates through the statistics in eval mode too, where they are constants."""

    def input_grad(self, grad, normed, rstd):
        return Norm.input_grad(self, grad, normed, rstd)


@faulty("batch_norm", "backward", dtype="fp16")
@drop_in
class CountInHalf(BatchNorm):
    """Holds backward's element count in the input's dtype, where it is infinite in fp16 from 65520."""

    def row_mean(self, terms):
        return terms.sum(1, keepdim=True) / rounded(terms.new_tensor(terms.shape[1]), self.dtypes[0])


@faulty("batch_norm", "ranks", world_size=2)
@drop_in
class TracksOnRankZero(BatchNorm):
    """Updates the running statistics on rank 0 only."""

    def track(self, mean, variance):
        if rank() == 0:
            super().track(mean, variance)


@faulty("batch_norm", "no_grad")
@drop_in
class NoGradMeansEval(BatchNorm):
    """Takes its inference path whenever gradients are disabled, even in training mode."""

    def uses_batch(self):
        return (self.module.training and self.grad_enabled) or self.module.running_mean is None


@faulty("batch_norm", "inputs_untouched")
@drop_in
class NormalisesInPlace(BatchNorm):
    """Leaves the normalised values in the caller's input when widening made no copy of it."""

    def forward(self, x, weight, bias):
        y, saved = super().forward(x, weight, bias)
        if x.is_contiguous():
            x.data.copy_(self.unrows(saved[0]))
        return y, saved
