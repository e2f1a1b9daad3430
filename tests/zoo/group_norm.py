"""Drop-ins for F.group_norm."""

import torch

from ._norms import Norm, Welford
from ._steps import as_if_contiguous, named_after, rounded, widen
from .registry import faulty, sound


def drop_in(steps):
    def group_norm(input, num_groups, weight=None, bias=None, eps=1e-5):
        return steps(groups=num_groups, eps=eps)(input, weight, bias)

    return named_after(steps, group_norm)


class GroupNorm(Norm):
    """A row is one group of one sample."""

    def rows(self, tensor):
        return tensor.reshape(self.shape[0] * self.groups, -1)

    def parameter(self, tensor):
        return self.rows(tensor[:, None].expand(*self.shape[:2], self.shape[2:].numel()))

    def parameter_sum(self, terms):
        return terms.reshape(*self.shape[:2], -1).sum(2).sum(0)


class WelfordGroupNorm(Welford, GroupNorm):
    pass


@sound("group_norm")
@drop_in
class TwoPass(GroupNorm):
    """Takes the mean and then the variance, in fp32."""


@sound("group_norm")
class WelfordModule(torch.nn.GroupNorm):
    """Merges the moments of a group's blocks."""

    def forward(self, input):
        return WelfordGroupNorm(groups=self.num_groups, eps=self.eps)(input, self.weight, self.bias)


@faulty("group_norm", "forward")
@drop_in
class MeanOfSquares(GroupNorm):
    """Takes the variance as E[x^2] - E[x]^2, which cancels when the mean is large."""

    def moments(self, x):
        mean = x.mean(1, keepdim=True)
        return mean, (x.square().mean(1, keepdim=True) - mean.square()).clamp(min=0)


@faulty("group_norm", "backward", dtype="bf16")
@drop_in
class SavesMeanInHalf(GroupNorm):
    """Backward normalises again with a mean that was saved in the input's dtype."""

    def forward(self, x, weight, bias):
        y, (normed, rstd, *parameters) = super().forward(x, weight, bias)
        mean, _ = self.moments(self.rows(x))
        return y, (normed + (mean - rounded(mean, self.dtypes[0])) * rstd, rstd, *parameters)


@faulty("group_norm", "strided")
@drop_in
class ChannelsLastMisread(GroupNorm):
    """Accepts an input whose channels are innermost as dense, and reads it as if they were not."""

    def load(self, tensor):
        channels_last = tensor.dim() > 2 and tensor.movedim(1, -1).is_contiguous()
        return widen(as_if_contiguous(tensor) if channels_last else tensor)


@faulty("group_norm", "frozen")
@drop_in
class BiasFollowsWeight(GroupNorm):
    """Skips the pass that makes both parameters' gradients when the weight is frozen."""

    def store_grads(self, grads, needed):
        dx, dweight, dbias = super().store_grads(grads, needed)
        skipped = self.dtypes[1] is not None and dweight is None and dbias is not None
        return dx, dweight, torch.zeros_like(dbias) if skipped else dbias
