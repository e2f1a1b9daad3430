"""Each expert's rows times its weight. `weight` is experts × out × in, and `offsets` says where their rows end.

`input` has the experts' rows one after another. `offsets` is int32, as `offs` of `F.grouped_mm` is. An expert may have
no rows.
"""

import torch
from torch import Tensor

from conformance import DtypeRule, Op, Operand, Profile

from ._sums import HALF_SUMS, cancelling


def inputs(p: Profile) -> dict[str, Tensor | Operand]:
    x = p.scale * (p.mean + torch.randn(p.rows, p.in_features))
    x[..., : p.zero_rows, :] = 0
    if p.swings:
        x[:, p.in_features // 2 :] *= -1
    weight = (p.mean + torch.randn(p.experts, p.out_features, p.in_features)) / p.in_features**0.5
    popularity = torch.rand(p.experts) + 0.2
    if p.idle and p.experts > 2:
        popularity[:: p.idle] = popularity[-1] = 0
    popularity[-1] += p.favourite * popularity.sum()
    counts = torch.multinomial(popularity, p.rows, replacement=True).bincount(minlength=p.experts)
    return {"input": x, "weight": Operand(weight, "parameter"), "offsets": counts.cumsum(0).int()}


def reference(p: Profile, input: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    counts = offsets.diff(prepend=offsets.new_zeros(1))
    pieces = zip(input.split(counts[counts > 0].tolist()), weight[counts > 0].mT.unbind(), strict=True)
    return torch.cat([rows @ own for rows, own in pieces])


OP = Op(
    stock="conformance.cases.kernels.eager:grouped_linear",
    inputs=inputs,
    reference=reference,
    call_function=lambda kernel, p, input, weight, offsets: kernel(input, weight, offsets),
    dtypes=DtypeRule(autocast={"cpu": "lower", "cuda": "lower", "xla": "lower"}),
    sizes={"rows": 37, "experts": 4, "in_features": 48, "out_features": 40},
    data={"mean": 0.0, "scale": 1.0, "swings": False, "zero_rows": 0, "idle": 0, "favourite": 0},
    everyday_data=["idle", "favourite"],
    size_ranges={
        "rows": (5, 66000),
        "experts": (3, 520, {"favourite": 1}),
        "in_features": (2, 8200),
        "out_features": (2, 33000),
    },
    bench_sizes={
        "small": {"rows": 256, "experts": 8, "in_features": 128, "out_features": 256},
        "typical": {"rows": 512, "experts": 8, "in_features": 512, "out_features": 1024},
        "large": {"rows": 512, "experts": 64, "in_features": 512, "out_features": 256},
    },
    profiles=[
        Profile("typical"),
        Profile(
            "idle_experts",
            experts=8,
            idle=3,
            rerun=True,
            finds="an expert with no rows: its gradient is never written, or its neighbours move",
        ),
        Profile(
            "unbalanced",
            rows=1500,
            experts=12,
            in_features=8,
            out_features=8,
            favourite=9,
            finds="a grid or a capacity sized for an even load",
        ),
        Profile("one_expert", experts=1, finds="a dimension of size one squeezed away"),
        Profile("one_row", rows=1, finds="a dimension of size one squeezed away, or experts with no rows"),
        Profile(
            "odd",
            rows=400,
            experts=3,
            in_features=67,
            out_features=35,
            finds="a tile that reaches into the next expert's rows",
        ),
        Profile(
            "deep",
            rows=8,
            experts=2,
            in_features=8192,
            out_features=4,
            mean=1,
            finds="products summed in half precision",
        ),
        Profile(
            "broad",
            rows=8,
            experts=2,
            in_features=4,
            out_features=8192,
            mean=0.5,
            upstream_mean=1,
            finds_in_backward="the input gradient summed in half precision",
        ),
        Profile(
            "tall",
            rows=16384,
            experts=2,
            in_features=8,
            out_features=8,
            mean=1,
            upstream_mean=1,
            finds_in_backward=HALF_SUMS,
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
        cancelling("cancel_in_features", rows=8, experts=2, in_features=8192, out_features=4, mean=0.7, swings=True),
        cancelling("cancel_rows", rows=8192, experts=1, in_features=8, out_features=8, mean=0.7),
    ],
)
