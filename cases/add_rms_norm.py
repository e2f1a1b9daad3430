"""The RMSNorm of input + residual. It returns (output, sum), and both get a gradient."""

from typing import Any

import torch
from torch import Tensor

from conformance import DtypeRule, Op, Operand, Profile

from ._norms import BENCH_SIZES, DATA, PROFILES, SIZE_RANGES, SIZES, rows_of


def inputs(p: Profile) -> dict[str, Operand]:
    residual = rows_of(p, p.width)
    if p.outlier:
        residual[..., p.width // 3] = p.outlier
    weight = Operand(1 + 0.5 * torch.randn(p.width), "parameter")
    return {"input": Operand(rows_of(p, p.width)), "residual": Operand(residual), "weight": weight}


def reference(p: Profile, input: Tensor, residual: Tensor, weight: Tensor) -> dict[str, Tensor]:
    total = input + residual
    return {"output": total * torch.rsqrt(total.square().mean(-1, keepdim=True) + p.eps) * weight, "sum": total}


def call_function(kernel: Any, p: Profile, input: Tensor, residual: Tensor, weight: Tensor) -> dict[str, Any]:
    output, total = kernel(input, residual, weight, eps=p.eps)
    return {"output": output, "sum": total}


OP = Op(
    stock="conformance.cases.kernels.eager:add_rms_norm",
    inputs=inputs,
    reference=reference,
    call_function=call_function,
    dtypes=DtypeRule(autocast={"cpu": "input", "cuda": "fp32", "xla": "input", "mps": "input"}),
    sizes=SIZES,
    options={"eps": 1e-5, "batch_dims": 1},
    data=DATA | {"outlier": 0},
    size_ranges=SIZE_RANGES | {"rows": (2, 66000)},
    bench_sizes=BENCH_SIZES,
    profiles=[
        *(each for each in PROFILES if not each.settings.keys() & {"dims", "elementwise_affine"}),
        Profile("other_eps", eps=0.1, finds="eps ignored"),
        Profile("outlier", outlier=8000, finds="one massive activation in the residual, whose square overflows fp16"),
    ],
)
