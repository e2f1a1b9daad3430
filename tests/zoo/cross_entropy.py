"""Drop-ins for F.cross_entropy with class-index targets."""

import torch

from ._losses import (
    Fused,
    as_function,
    autocast_dtype,
    max_and_log_sum,
    online_max_and_log_sum,
    rank,
    resolve_reduction,
)
from .registry import faulty, sound


class CrossEntropy(Fused):
    def __call__(
        self,
        input,
        target,
        weight=None,
        size_average=None,
        ignore_index=-100,
        reduce=None,
        reduction="mean",
        label_smoothing=0.0,
    ):
        self.reduction = resolve_reduction(size_average, reduce, reduction)
        x = input.movedim(1, -1).flatten(0, -2) if input.dim() > 1 else input[None]
        self.kept = target.reshape(-1, 1) != ignore_index
        self.labels = target.reshape(-1, 1).masked_fill(~self.kept, 0)
        self.weight = (x.new_ones(x.shape[1]) if weight is None else weight).float()
        self.row_weight = self.weight[self.labels] * self.kept
        self.smoothing = label_smoothing
        self.count = self.denominator() if self.reduction == "mean" else 1
        loss = self.apply(x)
        return loss.view(target.shape) if self.reduction == "none" else loss

    def forward(self, ctx, x):
        top, log_sum = max_and_log_sum(x.float())
        ctx.save_for_backward(x, top, log_sum)
        return self.loss(x.float() - top - log_sum)

    def backward(self, ctx, grad):
        x, top, log_sum = ctx.saved_tensors
        slope = self.slope(self.probabilities(x, top, log_sum))
        return self.scale(slope, grad.reshape(-1, 1), x)

    def loss(self, log_p):
        rows = -log_p.gather(1, self.labels) * self.row_weight * (1 - self.smoothing)
        if self.smoothing:
            rows = rows - self.smoothing * (log_p * self.weight).mean(1, keepdim=True)
        rows = rows.masked_fill(~self.kept, 0)
        return rows if self.reduction == "none" else rows.sum() / self.count

    def denominator(self):
        return self.row_weight.sum()

    def probabilities(self, x, top, log_sum):
        return (x.float() - top - log_sum).exp()

    def slope(self, p):
        """The gradient of the loss for an upstream gradient of 1."""
        hard, soft = self.row_weight * (1 - self.smoothing), self.soft_targets()
        slope = (p * (hard + soft.sum()) - soft).scatter_add(1, self.labels, -hard)
        return (slope / self.count).masked_fill(~self.kept, 0)

    def soft_targets(self):
        return self.weight * (self.smoothing / len(self.weight))

    def scale(self, slope, grad, x):
        return (slope * grad).to(x.dtype)


@sound("cross_entropy")
@as_function
class AlwaysFp32(CrossEntropy):
    """Hand-written backward from saved row statistics; the loss is always fp32."""


@sound("cross_entropy")
@as_function
class Online(CrossEntropy):
    """Autograd through an online softmax; with autocast off the loss has the input's dtype."""

    def apply(self, x):
        wide = x.float().masked_fill(~self.kept, 0)
        top, log_sum = online_max_and_log_sum(wide, 4096)
        loss = self.loss(wide - top - log_sum)
        return loss if autocast_dtype(x) else loss.to(x.dtype)


@faulty("cross_entropy", "forward")
@as_function
class MeanOverRows(CrossEntropy):
    """The mean divides by the number of kept rows, not by their class weights."""

    def denominator(self):
        return self.kept.sum()


@faulty("cross_entropy", "backward")
@as_function
class SmoothingUnweighted(CrossEntropy):
    """Backward leaves the class weights out of the smoothing term."""

    def soft_targets(self):
        return torch.full_like(self.weight, self.smoothing / len(self.weight))


@faulty("cross_entropy", "backward", dtype="bf16")
@as_function
class LogSumExpInHalf(CrossEntropy):
    """Logsumexp is kept for backward in the input's dtype."""

    def probabilities(self, x, top, log_sum):
        return (x.float() - (top + log_sum).to(x.dtype)).exp()


@faulty("cross_entropy", "loss_scale", dtype="fp16")
@as_function
class RoundedBeforeScaling(CrossEntropy):
    """The gradient is rounded to the input's dtype, and underflows, before upstream scales it."""

    def scale(self, slope, grad, x):
        return super().scale(slope.to(x.dtype).float(), grad, x)


@faulty("cross_entropy", "inputs_untouched")
@as_function
class LogitsHoldGradient(CrossEntropy):
    """Backward saves memory by writing the gradient over contiguous logits."""

    def scale(self, slope, grad, x):
        return x.data.contiguous().copy_(slope * grad).clone()


@faulty("cross_entropy", "no_grad")
@as_function
class EvalSkipsSmoothing(CrossEntropy):
    """Smoothing is computed with the gradient, so it is lost when none is needed."""

    def apply(self, x):
        if not (torch.is_grad_enabled() and x.requires_grad):
            self.smoothing = 0.0
        return super().apply(x)


@faulty("cross_entropy", "ranks", world_size=2)
@as_function
class VocabularyOffset(CrossEntropy):
    """Takes the data-parallel rank for a vocabulary shard, so labels match only on rank 0."""

    def apply(self, x):
        self.row_weight = self.row_weight * (self.labels // x.shape[1] == rank())
        return super().apply(x)
