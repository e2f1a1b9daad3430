"""What the two parallel linear layers share. Their sizes are one rank's."""

from typing import Any

import torch
from torch import Tensor

from conformance import DtypeRule, Operand, Profile

from ._sums import HALF_SUMS

RULE = DtypeRule(autocast={"cpu": "lower", "cuda": "lower", "xla": "lower"})
SIZES = {"rows": 37, "in_features": 24, "out_features": 20}
OPTIONS = {"bias": True, "batch_dims": 1, "uneven": False}
DATA = {"mean": 0.0, "scale": 1.0, "swings": False}
SIZE_RANGES = {"rows": (2, 66000), "in_features": (2, 8200), "out_features": (2, 8200)}
PROFILES = [
    Profile("typical"),
    Profile(
        "batched", rows=7, batch_dims=2, bias=False, finds="more than two dimensions mishandled, or a bias assumed"
    ),
    Profile("uneven", uneven=True, may_be_refused=True, finds="every shard taken to be of one size"),
    Profile("tall", rows=8192, in_features=4, out_features=4, mean=1, upstream_mean=1, finds_in_backward=HALF_SUMS),
    Profile("large", scale=1000, finds="an intermediate value overflowing fp16"),
]


def whole(p: Profile, size: int) -> int:
    return int(size * p.world_size + p.uneven)


def operands(p: Profile, in_features: int, out_features: int) -> dict[str, Operand]:
    x = p.scale * (p.mean + torch.randn(*[2] * (p.batch_dims - 1), p.rows, in_features))
    weight = (p.mean + torch.randn(out_features, in_features)) / in_features**0.5
    if p.swings:  # along the sharded dimension, so that the ranks' parts cancel
        weight.tensor_split(2, int(in_features > out_features))[1].neg_()
    bias = {"bias": Operand(torch.randn(out_features), "parameter")} if p.bias else {}
    return {"input": Operand(x), "weight": Operand(weight, "parameter"), **bias}


def reference(p: Profile, input: Tensor, weight: Tensor, bias: Tensor | float = 0) -> Tensor:
    return input @ weight.T + bias


def call_function(kernel: Any, p: Profile, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    return kernel(input, weight, bias, torch.distributed.group.WORLD)
