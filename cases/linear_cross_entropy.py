"""cross_entropy(linear(input, weight, bias), target): a language model's head and its loss in one call.

`input` is rows × features, `weight` is classes × features, and `target` has a class for each row.
"""

from typing import Any

import torch
from torch import Tensor

from conformance import DtypeRule, Op, Operand, Profile

from ._losses import reduce
from ._sums import cancelling

_CHUNKS = "the weight's gradient summed over chunks of rows in half precision"


def inputs(p: Profile) -> dict[str, Tensor | Operand]:
    x = p.mean + p.std * torch.randn(p.rows, p.features)
    weight = torch.randn(p.classes, p.features) / p.features**0.5
    target = torch.randint(p.classes, (p.rows,))
    target[torch.rand(p.rows) < p.commonest] = 1
    target[torch.rand(p.rows) < p.ignored] = p.ignore_index
    target[: p.ignored_rows] = p.ignore_index
    bias = {"bias": Operand(p.shift + torch.randn(p.classes), "parameter")} if p.bias else {}
    return {"input": x, "weight": Operand(weight, "parameter"), "target": target, **bias}


def reference(p: Profile, input: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None = None) -> Tensor:
    counted = target != p.ignore_index
    scores = torch.nn.functional.linear(input, weight, bias).to(input.dtype)
    log_probabilities = scores.log_softmax(-1, dtype=torch.promote_types(scores.dtype, torch.float32))
    losses = -log_probabilities.gather(-1, (target * counted)[:, None])[:, 0]
    if p.label_smoothing:
        losses = (1 - p.label_smoothing) * losses - p.label_smoothing * log_probabilities.mean(-1)
    losses = losses.where(counted, 0)
    return losses.sum() / counted.sum() if p.reduction == "mean" else reduce(losses, p.reduction)


def call_function(kernel: Any, p: Profile, input: Tensor, weight: Tensor, target: Tensor, **bias: Tensor) -> Any:
    chosen = {"ignore_index": p.ignore_index} if p.ignore_index != -100 else {}
    chosen |= {"label_smoothing": p.label_smoothing} if p.label_smoothing else {}
    return kernel(input, weight, target, reduction=p.reduction, **bias, **chosen)


OP = Op(
    stock="conformance.cases.kernels.eager:linear_cross_entropy",
    inputs=inputs,
    reference=reference,
    call_function=call_function,
    floor="stepwise",  # a sound kernel may store its logits in half precision
    dtypes=DtypeRule(autocast={"cpu": "lower", "cuda": "lower", "xla": "lower"}, loss=True),
    sizes={"rows": 37, "features": 24, "classes": 50},
    options={"reduction": "mean", "bias": False, "ignore_index": -100, "label_smoothing": 0.0},
    data={"mean": 0.0, "std": 2.0, "shift": 0, "commonest": 0.0, "ignored": 0.0, "ignored_rows": 0},
    everyday_data=["ignored"],
    severities={"tall": "at_scale"},
    size_ranges={
        "rows": (2, 66000, {"reduction": "none"}),
        "features": (2, 8200),
        "classes": (3, 131080, {"reduction": "none"}),
    },
    bench_sizes={
        "small": {"rows": 256, "features": 128, "classes": 1000},
        "typical": {"rows": 64, "features": 256, "classes": 32000},
        "large": {"rows": 32, "features": 64, "classes": 128256},
    },
    profiles=[
        Profile("typical"),
        Profile("per_sample", reduction="none", bias=True, rerun=True, finds="the upstream gradient read as a scalar"),
        Profile("sum", reduction="sum", ignore_index=3, ignored=0.3, finds="the reduction or ignore_index ignored"),
        Profile("ignored", ignored=0.3, finds="ignored rows counted in the mean, or given a gradient"),
        Profile("smoothed", label_smoothing=0.1, ignored=0.2, classes=7, bias=True, finds="label smoothing misapplied"),
        Profile("one_row", rows=1, finds="a dimension of size one squeezed away"),
        Profile("extreme", std=40, reduction="none", finds="exp overflowing, or a probability underflowing"),
        Profile(
            "negative", bias=True, shift=-120, classes=3, finds="a maximum that starts at 0, or a block padded with 0"
        ),
        Profile("far_below", bias=True, shift=-60000, std=256, finds="a finite number that stands for -inf"),
        Profile(
            "many_classes",
            rows=2,
            features=2,
            classes=70001,
            std=0.001,
            finds="a ragged last block, or a row's sum kept in half precision",
        ),
        Profile(
            "tall",
            rows=16400,
            features=4,
            classes=8,
            mean=4,
            commonest=0.5,
            finds="the sum over the rows kept in half, or overflowing fp16",
            finds_in_backward=_CHUNKS,
        ),
        Profile(
            "ignored_blocks",
            rows=8300,
            features=4,
            classes=4,
            ignored_rows=8200,
            finds="a chunk of rows that are all ignored, or a mean of the chunks' means",
        ),
        Profile(
            "many_rows", rows=66000, features=2, classes=3, std=0.5, finds="a 16-bit row count, or a count in fp16"
        ),
        cancelling("cancel_rows", rows=8192, features=4, classes=4, mean=1, std=1, commonest=0.9, reduction="none"),
    ],
)
