"""PyTorch's own grouped_mm, which takes each weight as in × out."""

from torch import Tensor
from torch.nn.functional import grouped_mm


def grouped_linear(input: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    return grouped_mm(input, weight.mT, offs=offsets)
