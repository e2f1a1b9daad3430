"""What the losses share."""

import torch
from torch import Tensor


def reduce(losses: Tensor, reduction: str) -> Tensor:
    return {"none": losses, "mean": losses.mean(), "sum": losses.sum()}[reduction]


def labels_without(blank: int, classes: int, *shape: int) -> Tensor:
    return (blank + torch.randint(1, classes, shape)) % classes


def lengths(batch: int, longest: int, shortest: int | None) -> Tensor:
    """Evenly spread from `longest` to `shortest`, in random order; without a `shortest`, all full."""
    return torch.linspace(longest, min(longest, longest if shortest is None else shortest), batch).long()[
        torch.randperm(batch)
    ]
