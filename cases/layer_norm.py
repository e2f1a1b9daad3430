"""torch.nn.functional.layer_norm, or nn.LayerNorm."""

from typing import Any

import torch
from torch import Tensor

from conformance import DtypeRule, Op, Operand, Profile, Store


def shape(p: Profile) -> tuple[int, ...]:
    """The normalised dimensions."""
    return (*[3] * (p.dims - 1), p.width)


def inputs(p: Profile) -> dict[str, Operand]:
    x = p.mean + p.std * torch.randn(*(2,) * (p.batch_dims - 1), p.rows, *shape(p))
    x[: p.zero_rows] = 0
    operands = {"input": Operand(x)}
    if p.elementwise_affine:
        operands["weight"] = Operand(1 + 0.5 * torch.randn(shape(p)), "parameter")
    if p.elementwise_affine and p.bias:
        operands["bias"] = Operand(0.5 * torch.randn(shape(p)), "parameter")
    return operands


def reference(p: Profile, store: Store, input: Tensor, weight: Tensor | float = 1, bias: Tensor | float = 0) -> Tensor:
    dims = tuple(range(-p.dims, 0))
    centred = input - input.mean(dims, keepdim=True)
    unit = centred * torch.rsqrt(centred.square().mean(dims, keepdim=True) + p.eps)
    return store(unit) * weight + bias


def call_function(
    kernel: Any, p: Profile, input: Tensor, weight: Tensor | None = None, bias: Tensor | None = None
) -> Any:
    return kernel(input, shape(p), weight=weight, bias=bias, eps=p.eps)


def build_module(kernel: Any, p: Profile) -> Any:
    switched_off = {option: False for option in ("elementwise_affine", "bias") if not p.settings[option]}
    return kernel(shape(p) if p.dims > 1 else p.width, eps=p.eps, **switched_off)


OP = Op(
    stock="torch.nn.functional:layer_norm",
    inputs=inputs,
    reference=reference,
    call_function=call_function,
    build_module=build_module,
    dtypes=DtypeRule(autocast={"cpu": "input", "cuda": "fp32", "xla": "input"}),
    sizes={"rows": 37, "width": 96},
    options={"eps": 1e-5, "elementwise_affine": True, "bias": True, "dims": 1, "batch_dims": 1},
    data={"mean": 0.0, "std": 1.0, "zero_rows": 0},
    profiles=[
        Profile("typical"),
        Profile("batched", rows=7, batch_dims=2, finds="an input with more than two dimensions mishandled"),
        Profile("narrow", rows=256, width=8, finds="the unbiased variance, or a row shorter than a block"),
        Profile("odd", rows=13, width=1031, finds="a ragged last block"),
        Profile(
            "wide", rows=4, width=16384, mean=1, std=3, heavy=True, finds="row statistics summed in half precision"
        ),
        Profile(
            "tall",
            rows=8192,
            width=32,
            upstream_mean=1,
            heavy=True,
            finds="parameter gradients summed in half precision",
        ),
        Profile("many_rows", rows=66000, width=8, heavy=True, finds="a 16-bit row count, or sums in half precision"),
        Profile("offset", rows=32, width=256, mean=100.2, std=0.5, finds="statistics rounded or cancelled"),
        Profile("large", std=300, finds="squares overflowing fp16"),
        Profile("tiny", std=0.003, finds="eps misplaced, or squares underflowing fp16"),
        Profile("zero_rows", zero_rows=3, eps=1e-8, upstream_scale=1 / 16, finds="eps ignored, or underflowing fp16"),
        Profile("no_bias", bias=False, eps=1e-2),
        Profile("no_affine", elementwise_affine=False),
        Profile("two_dims", width=20, dims=2, finds="only the last dimension normalised"),
    ],
)
