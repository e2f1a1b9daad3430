"""Drop-ins for torchaudio.functional.rnnt_loss."""

import torch

from ._losses import (
    LOG_ZERO,
    AlphaBeta,
    Tap,
    Traced,
    as_function,
    below,
    check_lengths,
    hold_finished,
    max_and_log_sum,
    online_max_and_log_sum,
    rank,
    reduce_loss,
    shift,
)
from .registry import faulty, sound


def diagonals(grid):
    """Rearrange [batch, t, u] as [t + u, batch, u], so that a step handles one anti-diagonal."""
    batch, frames, width = grid.shape
    arange = torch.arange(frames + width - 1, device=grid.device)
    t = arange[:, None] - arange[:width]
    skewed = grid.gather(1, t.clamp(0, frames - 1).expand(batch, -1, -1))
    return skewed.masked_fill((t < 0) | (t >= frames), LOG_ZERO).transpose(0, 1)


class RNNTLoss:
    lattice = AlphaBeta()

    def __call__(
        self,
        logits,
        targets,
        logit_lengths,
        target_lengths,
        blank=-1,
        clamp=-1,
        reduction="mean",
        fused_log_softmax=True,
    ):
        if clamp > 0:
            raise NotImplementedError("clamp is not supported")
        batch, frames, width, _ = logits.shape
        steps, counts = self.lengths(logit_lengths.long(), target_lengths.long(), logits)
        inside = below(steps, frames)[:, :, None] & below(counts + 1, width)[:, None]
        log_p = self.load(logits, inside[..., None])
        if fused_log_softmax:
            top, log_sum = self.statistics(log_p)
            log_p = log_p - top - log_sum

        labels = counts.new_zeros(batch, width)
        labels[:, :-1] = targets[:, : width - 1].masked_fill(~below(counts, width - 1), 0)
        emit = log_p.gather(3, labels[:, None, :, None].expand(-1, frames, -1, 1))[..., 0]
        emit = emit.masked_fill(~(inside & below(counts, width)[:, None]), LOG_ZERO)
        wait = log_p[..., blank].masked_fill(~inside, LOG_ZERO)
        edges = torch.stack([diagonals(wait), shift(diagonals(emit), 1)], 1).clamp(min=LOG_ZERO)
        final = below(counts + 1, width) & ~below(counts, width)
        losses = -self.lattice.apply(hold_finished(edges, steps + counts), final)
        return self.reduce(losses, counts, reduction)

    def lengths(self, steps, counts, logits):
        batch, frames, width, _ = logits.shape
        return (
            check_lengths("logit_lengths", steps, batch, 1, frames),
            check_lengths("target_lengths", counts, batch, 0, width - 1),
        )

    def load(self, logits, inside):
        return logits.float().masked_fill(~inside, 0)

    def statistics(self, logits):
        return max_and_log_sum(logits)

    def reduce(self, losses, counts, reduction):
        return reduce_loss(losses, reduction)


@sound("rnnt_loss")
@as_function
class ForwardBackward(RNNTLoss):
    """Alpha and beta in fp64 with a hand-written backward."""


@sound("rnnt_loss")
@as_function
class AlphaOnly(RNNTLoss):
    """Autograd through an online softmax and alpha, all in fp32."""

    lattice = Traced()

    def statistics(self, logits):
        return online_max_and_log_sum(logits)


@faulty("rnnt_loss", "forward")
@as_function
class EmptyTargetIsFree(RNNTLoss):
    """A sample with an empty target is skipped, though its blanks have a cost."""

    def reduce(self, losses, counts, reduction):
        return reduce_loss(losses.masked_fill(counts == 0, 0), reduction)


@faulty("rnnt_loss", "backward", dtype="fp16")
@as_function
class TablesInHalf(RNNTLoss):
    """Alpha and beta are stored in the logits' dtype: the loss is right, the gradient is not."""

    def load(self, logits, inside):
        self.lattice = AlphaBeta()
        self.lattice.store = lambda table: table.to(logits.dtype).double()
        return super().load(logits, inside)


@faulty("rnnt_loss", "backward")
@as_function
class GradientOfSum(RNNTLoss):
    """The mean divides the loss by the batch size, but not the gradient."""

    def reduce(self, losses, counts, reduction):
        if reduction == "mean":
            return Tap(value=lambda total: total / len(counts)).apply(losses.sum())
        return reduce_loss(losses, reduction)


@faulty("rnnt_loss", "second_backward")
@as_function
class ScalesSavedGradient(RNNTLoss):
    """Backward multiplies the saved gradient by the upstream one in place."""

    class Lattice(AlphaBeta):
        def backward(self, ctx, grad):
            return ctx.saved_tensors[0].data.mul_(grad[:, None]).clone()

    lattice = Lattice()


@faulty("rnnt_loss", "padding")
@as_function
class PaddingKeepsStaleGradient(RNNTLoss):
    """The gradient's buffer is not cleared, so a small leftover stays in the padding."""

    def load(self, logits, inside):
        loaded = logits.to(torch.float32, copy=True)
        if loaded.requires_grad:
            loaded.register_hook(lambda grad: torch.where(inside, grad, 1e-9))
        return loaded.masked_fill(~inside, 0)


@faulty("rnnt_loss", "bad_lengths")
@as_function
class LengthsClamped(RNNTLoss):
    """Lengths are clamped to the tensor, so swapped ones give a plausible loss."""

    def lengths(self, steps, counts, logits):
        return steps.clamp(1, logits.shape[1]), counts.clamp(0, logits.shape[2] - 1)


@faulty("rnnt_loss", "ranks", world_size=2)
@as_function
class NoDeviceGuard(RNNTLoss):
    """Launches on the first device, so other ranks read a loss that was never written."""

    def reduce(self, losses, counts, reduction):
        return reduce_loss(losses * (rank() == 0), reduction)
