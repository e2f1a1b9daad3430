"""Cross-entropy per token, with the classes split equally among the ranks."""

import torch
import torch.distributed as dist

from ._shards import Sharded
from ._steps import named_after
from .registry import faulty, sound


def drop_in(steps):
    def vocab_parallel_cross_entropy(input, target, group, label_smoothing=0.0):
        return steps(group=group, smoothing=label_smoothing)(input, target)

    return named_after(steps, vocab_parallel_cross_entropy)


class CrossEntropy(Sharded):
    def load(self, tensor):
        return super().load(tensor) if tensor.is_floating_point() else tensor

    def output_dtype(self):
        return torch.promote_types(self.dtypes[0], torch.float32)

    def maximum(self, x):
        return self.all_reduce(x.amax(-1, keepdim=True), dist.ReduceOp.MAX)

    def max_and_sum(self, x):
        top = self.maximum(x)
        return top, self.all_reduce((x - top).exp().sum(-1, keepdim=True))

    def class_mean(self, x):
        return self.all_reduce(x.mean(-1)) / self.ranks

    def forward(self, x, target):
        width = x.shape[-1]
        is_target = torch.arange(width, device=x.device) + self.rank * width == target[..., None]
        top, total = self.max_and_sum(x)
        log_p = x - top - total.log()
        loss = -self.all_reduce(log_p.where(is_target, 0).sum(-1))
        if self.smoothing:
            loss = (1 - self.smoothing) * loss - self.smoothing * self.class_mean(log_p)
        return loss, ((x - top).exp() / total, is_target)

    def backward(self, grad, p, is_target):
        wanted = (1 - self.smoothing) * is_target.to(p.dtype) + self.smoothing / (p.shape[-1] * self.ranks)
        return (p - wanted) * grad[..., None], None


@sound("vocab_parallel_cross_entropy")
@drop_in
class ReducesMaxFirst(CrossEntropy):
    """Agrees on each row's maximum, then adds the ranks' exponentials."""


@sound("vocab_parallel_cross_entropy")
@drop_in
class MergesLocalSums(CrossEntropy):
    """Gathers every rank's own maximum and sum at once, and rescales the sums."""

    def max_and_sum(self, x):
        # The floor keeps a slice that is all -inf from giving NaN.
        top = x.amax(-1, keepdim=True).clamp(min=torch.finfo(x.dtype).min)
        local = torch.stack([top, (x - top).exp().sum(-1, keepdim=True)])
        tops, totals = torch.stack(self.all_gather(local), 1)
        top = tops.amax(0)
        return top, (totals * (tops - top).exp()).sum(0)


@faulty("vocab_parallel_cross_entropy", "forward", world_size=2)
@drop_in
class SmoothsOverLocalSlice(CrossEntropy):
    """Takes the mean log-probability of this rank's classes for that of all classes."""

    def class_mean(self, x):
        return x.mean(-1)


@faulty("vocab_parallel_cross_entropy", "forward", world_size=3)
@drop_in
class LocalMaximum(CrossEntropy):
    """Shifts each slice by its own maximum, and adds the sums as if the shifts were equal."""

    def maximum(self, x):
        return x.amax(-1, keepdim=True)
