"""Each row, or each block of it, as fp8, MX or int8 codes with one scale. It returns (codes, scales).

`input` is rows × width, and `scales` is rows × blocks. For "fp8" and "int8", a scale is fp32: the largest magnitude
over 448 or 127, and at least 1e-12. For "mx", blocks are 32 long and scales are `float8_e8m0fnu`. It is forward only.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from conformance import DtypeRule, Op, Operand, Profile

LEAST_SCALE = 1e-12
_MX_BLOCK = 32


def inputs(p: Profile) -> dict[str, Operand]:
    x = p.std * torch.randn(p.rows, p.width) + p.mean
    x[:, 1::29] *= p.outliers
    x *= (p.spread * torch.randn(p.rows, 1)).exp2()
    x[: p.zero_rows] = 0
    return {"input": Operand(x, "constant")}


def reference(p: Profile, input: Tensor) -> dict[str, Tensor]:
    block = _MX_BLOCK if p.format == "mx" else p.block or input.shape[-1]
    blocks = F.pad(input, (0, -input.shape[-1] % block)).unflatten(-1, (-1, block))
    largest, limit = blocks.abs().amax(-1, keepdim=True), 127 if p.format == "int8" else 448
    if p.format == "mx":
        scales = ((largest.log2().floor() - 8).clamp(-127, 127) + 127).to(torch.uint8).view(torch.float8_e8m0fnu)
    else:
        scales = (largest / limit).clamp(min=LEAST_SCALE)
    values = (blocks / scales.to(input.dtype)).clamp(-limit, limit).flatten(-2)[:, : input.shape[-1]]
    codes = values.round().to(torch.int8) if p.format == "int8" else values.to(torch.float8_e4m3fn)
    return {"codes": codes, "scales": scales.squeeze(-1)}


def call_function(kernel: Any, p: Profile, input: Tensor) -> dict[str, Any]:
    codes, scales = kernel(input, format=p.format, **{"block": p.block} if p.block and p.format != "mx" else {})
    return {"codes": codes, "scales": scales}


def _in_each_format(name: str, finds: str, **settings: Any) -> list[Profile]:
    return [Profile(f"{name}_{each}", format=each, finds=finds, **settings) for each in ("fp8", "int8", "mx")]


OP = Op(
    stock="conformance.cases.kernels.eager:quantize",
    inputs=inputs,
    reference=reference,
    call_function=call_function,
    dtypes=DtypeRule(loss=True),  # its results do not follow the input's dtype
    sizes={"rows": 12, "width": 256},
    options={"format": "fp8", "block": None},
    data={"mean": 0.0, "std": 1.0, "outliers": 1.0, "spread": 0.0, "zero_rows": 0},
    everyday_data=["outliers", "zero_rows"],
    size_ranges={"rows": (2, 66000), "width": (8, 66000)},
    bench_sizes={
        "small": {"rows": 16, "width": 4096},
        "typical": {"rows": 512, "width": 4096},
        "large": {"rows": 512, "width": 14336, "block": 128},
    },
    profiles=[
        Profile("typical"),
        Profile("int8", format="int8", finds="truncation in the place of rounding, or 128 wrapping around"),
        Profile("mx", format="mx", finds="an exponent rounded the other way, or a missing saturation"),
        Profile("blocks", block=128, spread=2, finds="a scale taken from another block"),
        Profile("ragged", block=128, width=200, may_be_refused=True, finds="a ragged last block"),
        Profile("negative", mean=-3, finds="a maximum in the place of the largest magnitude"),
        Profile("outliers", outliers=60, finds="small codes flushed to zero"),
        *_in_each_format("zero_rows", "a scale of zero", zero_rows=3),
        *_in_each_format("tiny", "a scale that underflows in half precision", std=1e-4),
    ],
)
