"""warp-rnnt's RNN-T loss, which takes log-probabilities."""

from typing import Any

import warp_rnnt
from torch import Tensor


def rnnt_loss(
    logits: Tensor, targets: Tensor, logit_lengths: Tensor, target_lengths: Tensor, blank: int, reduction: str = "mean"
) -> Any:
    log_probs = logits.log_softmax(-1)
    return warp_rnnt.rnnt_loss(log_probs, targets, logit_lengths, target_lengths, reduction=reduction, blank=blank)
