"""gelu(input + bias), as an op of your own."""

import torch

from conformance import Op, Operand, Profile


def inputs(p):
    return {
        "input": p.std * torch.randn(p.rows, p.width),
        "bias": Operand(torch.randn(p.width), "parameter"),
    }


def reference(p, input, bias):
    x = input + bias
    return 0.5 * x * (1 + torch.erf(x / 2**0.5))


OP = Op(
    inputs=inputs,
    reference=reference,
    call_function=lambda kernel, p, input, bias: kernel(input, bias),
    sizes={"rows": 37, "width": 96},
    data={"std": 1.0},
    profiles=[
        Profile("typical"),
        Profile("large", std=300, finds="an intermediate value overflowing fp16"),
        Profile("tall", rows=8192, upstream_mean=1, finds="the bias gradient summed in half precision"),
    ],
)
