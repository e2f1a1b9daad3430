"""A linear layer with FP4 weights in blocks of 64."""

from _layers import by_bitsandbytes, example

__all__ = ["example", "kernel", "reference"]
kernel, reference = by_bitsandbytes("fp4")
