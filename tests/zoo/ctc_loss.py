"""Drop-ins for F.ctc_loss with padded targets."""

import torch
import torch.nn.functional as F

from ._losses import (
    LOG_ZERO,
    AlphaBeta,
    Tap,
    Traced,
    as_function,
    autocast_dtype,
    below,
    check_lengths,
    hold_finished,
    ignore_strides,
    reduce_loss,
)
from .registry import faulty, sound


class CTCLoss:
    lattice = AlphaBeta()

    def __call__(
        self,
        log_probs,
        targets,
        input_lengths,
        target_lengths,
        blank=0,
        reduction="mean",
        zero_infinity=False,
    ):
        frames, batch, _ = log_probs.shape
        steps = torch.as_tensor(input_lengths, device=log_probs.device).long()
        counts = torch.as_tensor(target_lengths, device=log_probs.device).long()
        steps = check_lengths("input_lengths", steps, batch, 0, frames)
        counts = self.check_counts(counts, batch, targets.shape[1])

        labels = counts.new_full((batch, 2 * targets.shape[1] + 1), blank)
        labels[:, 1::2] = targets.masked_fill(~below(counts, targets.shape[1]), blank)
        wide = self.load(log_probs).masked_fill(~below(steps, frames).T[..., None], 0)
        emit = wide.gather(2, labels.expand(frames, -1, -1)).clamp(min=LOG_ZERO)
        skip = emit.masked_fill(~self.may_skip(labels, blank), LOG_ZERO)
        edges = torch.stack([emit, emit, skip], 1)
        edges = hold_finished(edges, steps, self.idle_weight(log_probs, blank))
        final = below(2 * counts + 1, labels.shape[1]) & ~below(2 * counts - 1, labels.shape[1])

        losses = -self.lattice.apply(edges, final)
        losses = losses.masked_fill(losses > -LOG_ZERO / 2, 0 if zero_infinity else torch.inf)
        if reduction == "mean":
            losses = losses / counts.clamp(min=1)
        return reduce_loss(losses, reduction).to(self.result_dtype(log_probs))

    def check_counts(self, counts, batch, width):
        return check_lengths("target_lengths", counts, batch, 0, width)

    def load(self, log_probs):
        return log_probs.float()

    def may_skip(self, labels, blank):
        return (labels != blank) & (labels != F.pad(labels, (2, 0), value=blank)[:, :-2])

    def idle_weight(self, log_probs, blank):
        return 0.0

    def result_dtype(self, log_probs):
        return torch.float32


@sound("ctc_loss")
@as_function
class ForwardBackward(CTCLoss):
    """Alpha and beta in fp64 with a hand-written backward; the loss is always fp32."""


@sound("ctc_loss")
@as_function
class AlphaOnly(CTCLoss):
    """Autograd through alpha in fp32; with autocast off the loss has the input's dtype."""

    lattice = Traced()

    def result_dtype(self, log_probs):
        return torch.float32 if autocast_dtype(log_probs) else log_probs.dtype


@faulty("ctc_loss", "forward")
@as_function
class RepeatsMerge(CTCLoss):
    """A path may skip the blank between two equal labels."""

    def may_skip(self, labels, blank):
        return labels != blank


@faulty("ctc_loss", "backward")
@as_function
class NaNWhenImpossible(CTCLoss):
    """zero_infinity clears the loss of an impossible sample but leaves its gradient NaN."""

    class Lattice(AlphaBeta):
        def drop_impossible(self, occupancy, total):
            return occupancy.masked_fill(total[:, None] < LOG_ZERO / 2, torch.nan)

    lattice = Lattice()


@faulty("ctc_loss", "backward")
@as_function
class UpstreamAsScalar(CTCLoss):
    """With reduction="none", every sample is given the first sample's upstream gradient."""

    def __call__(self, *args, **kwargs):
        first = Tap(grad=lambda grad: grad.flatten()[0].expand_as(grad))
        return first.apply(super().__call__(*args, **kwargs))


@faulty("ctc_loss", "padding")
@as_function
class PaddingCountsAsBlank(CTCLoss):
    """Padded frames are scored as certain blanks, and backward credits the blank for them."""

    def idle_weight(self, log_probs, blank):
        return Tap(value=torch.zeros_like).apply(log_probs[..., blank, None].float())


@faulty("ctc_loss", "bad_lengths")
@as_function
class TargetLengthsClamped(CTCLoss):
    """Target lengths that exceed the tensor are clamped to it."""

    def check_counts(self, counts, batch, width):
        return super().check_counts(counts.clamp(max=width), batch, width)


@faulty("ctc_loss", "strided")
@as_function
class AssumesTimeMajor(CTCLoss):
    """Reads the log-probs as contiguous, though they are often a transposed view."""

    def load(self, log_probs):
        return Tap(value=ignore_strides).apply(log_probs).float()


@faulty("ctc_loss", "dtype", autocast="bf16")
@as_function
class LossInAutocastDtype(CTCLoss):
    """Under autocast the loss comes back in the autocast dtype."""

    def result_dtype(self, log_probs):
        return autocast_dtype(log_probs) or torch.float32
