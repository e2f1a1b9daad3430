"""fast_rnnt's unpruned RNN-T loss."""

from typing import Any

import fast_rnnt
import torch
from torch import Tensor


def rnnt_loss(
    logits: Tensor, targets: Tensor, logit_lengths: Tensor, target_lengths: Tensor, blank: int, reduction: str = "mean"
) -> Any:
    starts = torch.zeros_like(logit_lengths)
    boundary = torch.stack([starts, starts, target_lengths, logit_lengths], dim=1).long()
    return fast_rnnt.rnnt_loss(logits, targets.long(), termination_symbol=blank, boundary=boundary, reduction=reduction)
