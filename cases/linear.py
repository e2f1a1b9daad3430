"""torch.nn.functional.linear, or nn.Linear."""

from typing import Any

import torch
from torch import Tensor

from conformance import DtypeRule, Op, Operand, Profile

from ._sums import HALF_SUMS, cancelling


def inputs(p: Profile) -> dict[str, Operand]:
    x = p.scale * (p.mean + torch.randn(*[2] * (p.batch_dims - 1), p.rows, p.in_features))
    x[..., : p.zero_rows, :] = 0
    if p.swings:
        x[..., p.in_features // 2 :] *= -1
    weight = (p.mean + torch.randn(p.out_features, p.in_features)) / p.in_features**0.5
    bias = {"bias": Operand(torch.randn(p.out_features), "parameter")} if p.bias else {}
    return {"input": Operand(x), "weight": Operand(weight, "parameter"), **bias}


def reference(p: Profile, input: Tensor, weight: Tensor, bias: Tensor | float = 0) -> Tensor:
    return input @ weight.T + bias


def build_module(kernel: Any, p: Profile) -> Any:
    return kernel(p.in_features, p.out_features, **{} if p.bias else {"bias": False})


OP = Op(
    stock="torch.nn.functional:linear",
    inputs=inputs,
    reference=reference,
    call_function=lambda kernel, p, input, weight, bias=None: kernel(input, weight, bias=bias),
    build_module=build_module,
    dtypes=DtypeRule(autocast={"cpu": "lower", "cuda": "lower", "xla": "lower"}),
    sizes={"rows": 37, "in_features": 96, "out_features": 40},
    options={"bias": True, "batch_dims": 1},
    data={"mean": 0.0, "scale": 1.0, "swings": False, "zero_rows": 0},
    size_ranges={"rows": (2, 66000), "in_features": (2, 66000), "out_features": (2, 262152)},
    bench_sizes={
        "small": {"rows": 128, "in_features": 256, "out_features": 256},
        "typical": {"rows": 256, "in_features": 768, "out_features": 3072},
        "large": {"rows": 64, "in_features": 4096, "out_features": 4096},
    },
    profiles=[
        Profile("typical"),
        Profile("batched", rows=7, batch_dims=2, rerun=True, finds="an input with more than two dimensions mishandled"),
        Profile("odd", rows=3, in_features=131, out_features=67, bias=False, finds="a ragged last block"),
        Profile("deep", rows=8, in_features=16384, out_features=8, mean=1, finds="products summed in half precision"),
        Profile(
            "broad",
            rows=8,
            in_features=8,
            out_features=16384,
            mean=0.5,
            upstream_mean=1,
            finds_in_backward="the input gradient summed in half precision",
        ),
        Profile(
            "tall",
            rows=8192,
            in_features=16,
            out_features=32,
            mean=1,
            upstream_mean=1,
            finds_in_backward=HALF_SUMS,
        ),
        Profile(
            "many_rows",
            rows=66000,
            in_features=8,
            out_features=8,
            finds="a 16-bit row count, or sums in half precision",
        ),
        Profile("zero_rows", zero_rows=3, finds="a scale of zero, for a row or a block of zeros"),
        Profile("zeros", scale=0, upstream_scale=0, finds="a scale of zero, for a tensor of zeros"),
        Profile(
            "tiny",
            scale=1e-4,
            upstream_scale=2**-12,
            finds="a scale that is missing, clamped or kept from an earlier call",
        ),
        Profile("large", scale=1000, finds="an intermediate value overflowing fp16"),
        cancelling("cancel_in_features", rows=8, in_features=16384, out_features=8, mean=0.7, swings=True),
        cancelling("cancel_out_features", rows=8, in_features=8, out_features=16384, mean=0.7),
        cancelling("cancel_rows", rows=16384, in_features=8, out_features=8, mean=0.7),
    ],
)
