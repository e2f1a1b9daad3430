"""A linear layer whose weight is (codes - zeros) * scales, in groups along the input features.

`scales` and `zeros` are out × groups. With `zeros`, each byte of `codes` holds two of four bits, the first in its low
half. Without, they are int8. It is forward only.
"""

from typing import Any

import torch
from torch import Tensor

from conformance import DtypeRule, Op, Operand, Profile


def inputs(p: Profile) -> dict[str, Operand]:
    """Codes of four bits lie two in a byte, the first in its low half. Those of eight are signed, and have no zeros."""
    width, groups = p.groups * p.group_size, (p.out_features, p.groups)
    x = p.scale * (p.mean + torch.randn(p.rows, width))
    x[:, 1::29] *= p.outliers
    scales = (0.5 + torch.rand(groups)) / (2 ** (p.bits - 2) * width**0.5)
    if p.bits == 8:
        weight = {"codes": torch.randint(-128 + 96 * bool(p.mean), 128, (p.out_features, width), dtype=torch.int8)}
    else:
        codes = torch.randint(256, (p.out_features, width // 2), dtype=torch.uint8)
        weight = {"codes": codes, "zeros": torch.randint(6, 11, groups).float() - 4 * bool(p.mean)}
    return {name: Operand(each, "constant") for name, each in {"input": x, "scales": scales, **weight}.items()}


def reference(p: Profile, input: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor | None = None) -> Tensor:
    codes = codes if zeros is None else torch.stack([codes & 15, codes >> 4], -1)
    groups = codes.reshape(*scales.shape, -1).to(input.dtype)
    return input @ ((groups if zeros is None else groups - zeros[..., None]) * scales[..., None]).flatten(1).T


def call_function(kernel: Any, p: Profile, input: Tensor, codes: Tensor, scales: Tensor, **zeros: Tensor) -> Any:
    return kernel(input, codes, scales, **zeros)


_DEEP: dict[str, Any] = {"out_features": 8, "groups": 128, "group_size": 128, "mean": 1}
OP = Op(
    stock="conformance.cases.kernels.eager:quantized_linear",
    inputs=inputs,
    reference=reference,
    call_function=call_function,
    dtypes=DtypeRule(autocast={"cpu": "lower", "cuda": "lower", "xla": "lower"}),
    sizes={"rows": 20, "groups": 4, "out_features": 48},
    options={"bits": 4, "group_size": 32},
    data={"mean": 0.0, "scale": 1.0, "outliers": 1.0},
    everyday_data=["outliers"],
    size_ranges={"rows": (2, 8200, {"groups": 1}), "groups": (1, 520), "out_features": (2, 66000, {"groups": 1})},
    bench_sizes={
        "small": {"rows": 1, "groups": 8, "group_size": 128, "out_features": 1024},
        "typical": {"rows": 16, "groups": 16, "group_size": 128, "out_features": 2048},
        "large": {"rows": 128, "groups": 32, "group_size": 128, "out_features": 2048},
    },
    profiles=[
        Profile("typical"),
        Profile("int8", bits=8, finds="signed codes read as unsigned ones"),
        Profile("one_group", groups=1, group_size=128, finds="a dimension of size one squeezed away"),
        Profile("one_row", rows=1, finds="a path of its own for decoding"),
        Profile("deep", rows=8, **_DEEP, finds="products summed in half precision"),
        Profile("deep_one_row", rows=1, **_DEEP, finds="products summed in half precision when decoding"),
        Profile("outliers", outliers=60, bits=8, scale=10, finds="the codes' product overflowing before it is scaled"),
    ],
)
