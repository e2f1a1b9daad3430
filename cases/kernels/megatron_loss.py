"""megatron-core's vocab-parallel cross-entropy."""

from typing import Any

from megatron.core import parallel_state
from megatron.core.tensor_parallel import vocab_parallel_cross_entropy
from torch import Tensor


def cross_entropy(input: Tensor, target: Tensor, group: Any, label_smoothing: float = 0.0) -> Any:
    parallel_state._TENSOR_MODEL_PARALLEL_GROUP = group
    # Megatron spreads the smoothing over the other classes, and PyTorch over all of them.
    classes = input.shape[-1] * group.size()
    return vocab_parallel_cross_entropy(input, target, label_smoothing * (classes - 1) / classes)
