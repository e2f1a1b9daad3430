"""A linear layer with int8 weights and a scale for each row."""

from _layers import by_torchao, example
from torchao.quantization import Int8WeightOnlyConfig

__all__ = ["example", "kernel", "reference"]
kernel, reference = by_torchao(Int8WeightOnlyConfig(set_inductor_config=False))
