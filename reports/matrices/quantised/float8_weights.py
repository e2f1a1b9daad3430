"""A linear layer with float8 weights and a scale for each row."""

from _layers import by_torchao, example
from torchao.quantization import Float8WeightOnlyConfig

__all__ = ["example", "kernel", "reference"]
kernel, reference = by_torchao(Float8WeightOnlyConfig(set_inductor_config=False))
