"""torch.nn.functional.rms_norm, or nn.RMSNorm."""

from typing import Any

import torch
from torch import Tensor

from conformance import DtypeRule, Op, Profile, Store

from ._norms import BENCH_SIZES, DATA, OPTIONS, PROFILES, SIZE_RANGES, SIZES, input_and_weight, shape


def reference(p: Profile, store: Store, input: Tensor, weight: Tensor | float = 1) -> Tensor:
    mean_square = input.square().mean(tuple(range(-p.dims, 0)), keepdim=True)
    return store(input * torch.rsqrt(mean_square + p.eps)) * weight


def build_module(kernel: Any, p: Profile) -> Any:
    options = {} if p.elementwise_affine else {"elementwise_affine": False}
    return kernel(shape(p) if p.dims > 1 else p.width, eps=p.eps, **options)


OP = Op(
    stock="torch.nn.functional:rms_norm",
    inputs=input_and_weight,
    reference=reference,
    call_function=lambda kernel, p, input, weight=None: kernel(input, shape(p), weight=weight, eps=p.eps),
    build_module=build_module,
    dtypes=DtypeRule(autocast={"cpu": "input", "cuda": "fp32", "xla": "input", "mps": "input"}),
    sizes=SIZES,
    size_ranges=SIZE_RANGES,
    options=OPTIONS,
    data=DATA,
    bench_sizes=BENCH_SIZES,
    profiles=PROFILES,
)
