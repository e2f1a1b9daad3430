"""PyTorch's own linear_cross_entropy, in chunks. Without `options` it would only call linear and cross_entropy."""

from typing import Any

from torch import Tensor
from torch.nn import LinearCrossEntropyOptions, functional


def linear_cross_entropy(
    input: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None = None, **keywords: Any
) -> Tensor:
    options = LinearCrossEntropyOptions()
    return functional.linear_cross_entropy(input, weight, target, linear_bias=bias, options=options, **keywords)
