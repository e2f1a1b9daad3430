"""Kernels for the cross entropy of a linear layer's logits."""

import torch

from ._losses import blocks, max_and_log_sum, online_max_and_log_sum
from ._steps import Lowered, SplitsProducts, Steps, named_after, rounded, running_sum
from .registry import faulty, sound


def drop_in(steps):
    def linear_cross_entropy(
        input, weight, target, reduction="mean", bias=None, ignore_index=-100, label_smoothing=0.0
    ):
        kept = target != ignore_index
        kernel = steps(target=(target * kept)[:, None], kept=kept, reduction=reduction, smoothing=label_smoothing)
        return kernel(input, weight, bias)

    return named_after(steps, linear_cross_entropy)


class LinearCrossEntropy(Steps):
    """Saves each row's maximum and log-sum, and makes the logits again in backward."""

    def output_dtype(self):
        return torch.float32

    def matmul(self, a, b):
        return a @ b

    def logits(self, x, weight, bias):
        logits = self.matmul(x, weight.T)
        return logits if bias is None else logits + bias

    def statistics(self, logits):
        return max_and_log_sum(logits)

    def divisor(self):
        return self.kept.sum() if self.reduction == "mean" else 1

    def forward(self, x, weight, bias):
        logits = self.logits(x, weight, bias)
        top, log_sum = self.statistics(logits)
        surprise = top - logits + log_sum
        losses = surprise.gather(1, self.target)[:, 0]
        if self.smoothing:
            losses = (1 - self.smoothing) * losses + self.smoothing * surprise.mean(1)
        losses = losses.where(self.kept, 0.0)
        return losses if self.reduction == "none" else losses.sum() / self.divisor(), (x, weight, bias, top, log_sum)

    def row_scales(self, grad):
        return torch.where(self.kept, grad / self.divisor(), 0.0)

    def logit_grad(self, grad, p):
        wanted = torch.zeros_like(p).scatter_(1, self.target, 1 - self.smoothing) + self.smoothing / p.shape[1]
        return (p - wanted) * self.row_scales(grad)[:, None]

    def weight_grad(self, dlogits, x):
        return self.matmul(dlogits.T, x)

    def backward(self, grad, x, weight, bias, top, log_sum):
        dlogits = self.logit_grad(grad, (self.logits(x, weight, bias) - top - log_sum).exp())
        return self.matmul(dlogits, weight), self.weight_grad(dlogits, x), dlogits.sum(0)


@sound("linear_cross_entropy")
@drop_in
class RoundsOnce(LinearCrossEntropy):
    """Keeps the logits and their gradient in fp32."""


@sound("linear_cross_entropy")
@drop_in
class Online(Lowered, SplitsProducts, LinearCrossEntropy):
    """Rounds the operands and the logits, as Liger does, and takes the classes a block at a time."""

    def logits(self, x, weight, bias):
        return rounded(super().logits(x, weight, bias), self.dtypes[0])

    def statistics(self, logits):
        return online_max_and_log_sum(logits, max(128, logits.shape[1] // 8))


@faulty("linear_cross_entropy", "forward")
@drop_in
class PaddedClassesCount(LinearCrossEntropy):
    """Pads a vocabulary over 1,024 to a multiple of 128 with rows of zeros, whose logits join the softmax."""

    def statistics(self, logits):
        return max_and_log_sum(blocks(logits, 128).flatten(1) if logits.shape[1] > 1024 else logits)


@faulty("linear_cross_entropy", "backward")
@drop_in
class UpstreamReadAsScalar(LinearCrossEntropy):
    """Scales every row by the first element of the upstream gradient."""

    def row_scales(self, grad):
        return super().row_scales(grad.flatten()[0])


@faulty("linear_cross_entropy", "backward", dtype="bf16")
@drop_in
class WeightGradInHalf(LinearCrossEntropy):
    """Keeps the weight's gradient in the weight's dtype between chunks of 128 rows."""

    def weight_grad(self, dlogits, x):
        return running_sum(map(super().weight_grad, dlogits.split(128), x.split(128)), self.dtypes[1])


@faulty("linear_cross_entropy", "forward", dtype="fp16")
@drop_in
class CountInHalf(LinearCrossEntropy):
    """Counts the kept rows in the input's dtype, so that the mean of more than 65,519 is zero."""

    def divisor(self):
        return torch.as_tensor(super().divisor()).to(self.dtypes[0])
