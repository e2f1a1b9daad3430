"""What the losses share."""

from collections.abc import Mapping
from typing import Literal

from torch import Tensor

LOSS_POLICY: Mapping[str, Literal["fp32"]] = {"cpu": "fp32", "cuda": "fp32", "xla": "fp32"}


def reduce(losses: Tensor, reduction: str) -> Tensor:
    return {"none": losses, "mean": losses.mean(), "sum": losses.sum()}[reduction]
