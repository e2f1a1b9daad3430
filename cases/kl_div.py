"""torch.nn.functional.kl_div, or nn.KLDivLoss."""

from typing import Any

import torch
from torch import Tensor

from conformance import DtypeRule, Op, Operand, Profile

from ._losses import LOSS_POLICY, reduce


def inputs(p: Profile) -> dict[str, Operand]:
    teacher = p.std * torch.randn(p.rows, p.classes)
    student = teacher + p.gap * torch.randn_like(teacher)
    # The gradient of a probability of zero is infinite.
    if not (p.log_target or p.target_gradient):
        teacher[:, : int(p.zero_share * p.classes)] = -torch.inf
    target = teacher.log_softmax(-1) if p.log_target else teacher.softmax(-1).clamp(min=1e-6 * p.target_gradient)
    role: Any = "input" if p.target_gradient else "constant"
    return {"input": Operand(student.log_softmax(-1)), "target": Operand(target, role, "B")}


def reference(p: Profile, input: Tensor, target: Tensor) -> Tensor:
    losses = target.exp() * (target - input) if p.log_target else target.xlogy(target) - target * input
    return losses.sum() / len(input) if p.reduction == "batchmean" else reduce(losses, p.reduction)


def keywords(p: Profile) -> dict[str, Any]:
    return {"reduction": p.reduction, **({"log_target": True} if p.log_target else {})}


OP = Op(
    stock="torch.nn.functional:kl_div",
    inputs=inputs,
    reference=reference,
    call_function=lambda kernel, p, input, target: kernel(input, target, **keywords(p)),
    build_module=lambda kernel, p: kernel(**keywords(p)),
    dtypes=DtypeRule(autocast=LOSS_POLICY, loss=True),
    sizes={"rows": 37, "classes": 50},
    options={"reduction": "batchmean", "log_target": False, "target_gradient": False},
    data={"std": 2.0, "gap": 1.0, "zero_share": 0.0},
    size_ranges={"rows": (2, 66000, {"reduction": "none"}), "classes": (3, 131080, {"reduction": "none"})},
    bench_sizes={
        "small": {"rows": 256, "classes": 1000},
        "typical": {"rows": 32, "classes": 32000},
        "large": {"rows": 16, "classes": 128256},
    },
    profiles=[
        Profile("typical"),
        Profile("per_element", reduction="none", rerun=True, finds="the upstream gradient read as a scalar"),
        Profile("sum", reduction="sum", finds="the reduction ignored"),
        Profile("mean", reduction="mean", finds="mean and batchmean mixed up"),
        Profile("log_target", log_target=True, finds="log_target ignored"),
        Profile("learned_target", target_gradient=True, finds="the target's gradient dropped"),
        Profile("learned_log_target", target_gradient=True, log_target=True, finds="the target's gradient dropped"),
        Profile("close", gap=0.05, reduction="none", finds="two products rounded before they cancel"),
        Profile("zeros", zero_share=0.5, reduction="none", finds="0 * log 0 giving NaN"),
        Profile("zero_blocks", rows=2, classes=40003, zero_share=0.9, finds="a block of zeros, or a ragged last one"),
        Profile("confident", std=12, reduction="none", finds="an eps that distorts small probabilities"),
        Profile("flat", rows=2, classes=70001, std=0.3, finds="a row's sum kept in half precision"),
        Profile("many_rows", rows=66000, classes=3, finds="a 16-bit row count, or a count in fp16"),
        Profile("tall", rows=16400, classes=4, gap=16, finds="the sum over the rows kept in half, or overflowing fp16"),
    ],
)
