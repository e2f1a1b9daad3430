"""warprnnt_numba's RNN-T loss."""

from typing import Any

from torch import Tensor
from warprnnt_numba import RNNTLossNumba


def rnnt_loss(
    logits: Tensor, targets: Tensor, logit_lengths: Tensor, target_lengths: Tensor, blank: int, reduction: str = "mean"
) -> Any:
    loss = RNNTLossNumba(blank=blank, reduction=reduction)(logits, targets, logit_lengths, target_lengths)
    return loss if reduction == "none" else loss.squeeze(0)
