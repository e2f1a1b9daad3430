"""A linear layer with int4 weights and a scale for each group of 32."""

import torch
from _layers import by_torchao, example
from torchao.quantization import IntxWeightOnlyConfig, PerGroup

__all__ = ["example", "kernel", "reference"]
kernel, reference = by_torchao(IntxWeightOnlyConfig(torch.int4, PerGroup(32)))
