"""torch.nn.functional.layer_norm, or nn.LayerNorm."""

from typing import Any

import torch
from torch import Tensor

from conformance import DtypeRule, Op, Operand, Profile, Store

from ._norms import BENCH_SIZES, DATA, OPTIONS, PROFILES, SIZE_RANGES, SIZES, input_and_weight, shape


def inputs(p: Profile) -> dict[str, Operand]:
    operands = input_and_weight(p)
    if p.elementwise_affine and p.bias:
        operands["bias"] = Operand(0.5 * torch.randn(shape(p)), "parameter")
    return operands


def reference(p: Profile, store: Store, input: Tensor, weight: Tensor | float = 1, bias: Tensor | float = 0) -> Tensor:
    dims = tuple(range(-p.dims, 0))
    centred = input - input.mean(dims, keepdim=True)
    unit = centred * torch.rsqrt(centred.square().mean(dims, keepdim=True) + p.eps)
    return store(unit) * weight + bias


def call_function(kernel: Any, p: Profile, input: Tensor, weight: Any = None, bias: Any = None) -> Any:
    return kernel(input, shape(p), weight=weight, bias=bias, eps=p.eps)


def build_module(kernel: Any, p: Profile) -> Any:
    switched_off = {option: False for option in ("elementwise_affine", "bias") if not getattr(p, option)}
    return kernel(shape(p) if p.dims > 1 else p.width, eps=p.eps, **switched_off)


OP = Op(
    stock="torch.nn.functional:layer_norm",
    inputs=inputs,
    reference=reference,
    call_function=call_function,
    build_module=build_module,
    dtypes=DtypeRule(autocast={"cpu": "input", "cuda": "fp32", "xla": "input"}),
    sizes=SIZES,
    size_ranges=SIZE_RANGES,
    options=OPTIONS | {"bias": True},
    data=DATA,
    bench_sizes=BENCH_SIZES,
    profiles=[*PROFILES, Profile("no_bias", bias=False)],
)
