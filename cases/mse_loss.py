"""torch.nn.functional.mse_loss, or nn.MSELoss. The target gets a gradient too."""

import torch
from torch import Tensor

from conformance import DtypeRule, Op, Operand, Profile

from ._losses import LOSS_POLICY, reduce


def inputs(p: Profile) -> dict[str, Operand]:
    target = p.mean + torch.randn(p.rows, p.width)
    return {"input": Operand(target + p.gap * torch.randn_like(target)), "target": Operand(target, dtype="B")}


def reference(p: Profile, input: Tensor, target: Tensor) -> Tensor:
    return reduce((input - target).square(), p.reduction)


OP = Op(
    stock="torch.nn.functional:mse_loss",
    inputs=inputs,
    reference=reference,
    call_function=lambda kernel, p, input, target: kernel(input, target, reduction=p.reduction),
    build_module=lambda kernel, p: kernel(reduction=p.reduction),
    dtypes=DtypeRule(autocast=LOSS_POLICY, loss=True),
    sizes={"rows": 37, "width": 29},
    options={"reduction": "mean"},
    data={"mean": 0.0, "gap": 1.0},
    size_ranges={"rows": (2, 66000, {"reduction": "none"}), "width": (2, 1_000_003, {"reduction": "none"})},
    bench_sizes={
        "small": {"rows": 256, "width": 80},
        "typical": {"rows": 8000, "width": 80},
        "large": {"rows": 128, "width": 16384},
    },
    profiles=[
        Profile("typical"),
        Profile("per_element", reduction="none", rerun=True, finds="the upstream gradient read as a scalar"),
        Profile("sum", reduction="sum", finds="the reduction ignored"),
        Profile("close", mean=100.2, gap=0.25, finds="the target rounded, or the square expanded so that it cancels"),
        Profile("far", gap=150, finds="squares overflowing fp16"),
        Profile("large_sum", gap=20, reduction="sum", finds="the sum overflowing fp16"),
        Profile("million", rows=1, width=1_000_003, finds="the sum, or 1 / count, kept in half precision"),
    ],
)
