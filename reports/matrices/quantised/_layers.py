"""A quantised layer's reference, which is a plain one with the dequantised weights."""

import torch
from torch import nn

IN_FEATURES, OUT_FEATURES = 256, 64


def plain():
    torch.manual_seed(0)
    return nn.Linear(IN_FEATURES, OUT_FEATURES, bias=False).requires_grad_(False)


def holding(weight):
    layer = plain()
    layer.weight.copy_(weight)
    return layer


def example(rows=16):
    return (torch.randn(rows, IN_FEATURES),)


def by_torchao(config):
    from torchao.quantization import quantize_

    quantize_(layer := plain(), config)
    return layer, holding(layer.weight.dequantize())


def by_bitsandbytes(quant_type):
    import bitsandbytes as bnb

    layer = bnb.nn.Linear4bit(IN_FEATURES, OUT_FEATURES, bias=False, quant_type=quant_type)
    layer.load_state_dict(plain().state_dict())
    layer = layer.to("cpu")  # which quantises it
    return layer, holding(bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state))
