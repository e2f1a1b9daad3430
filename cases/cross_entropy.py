"""torch.nn.functional.cross_entropy, or nn.CrossEntropyLoss, with class indices as targets.

Probabilities as targets are not covered.
"""

from typing import Any

import torch
from torch import Tensor

from conformance import DtypeRule, Op, Operand, Profile, Store

from ._losses import LOSS_POLICY, reduce
from ._softmax import log_probabilities


def inputs(p: Profile) -> dict[str, Tensor | Operand]:
    positions = (p.rows, *[5] * (p.dims - 2))
    hidden, end = int(p.masked * p.classes), p.classes - int(p.masked_end * p.classes)
    target = torch.randint(hidden, end, positions)
    logits = p.mean + p.std * torch.randn(*positions, p.classes)
    logits[..., :hidden] = logits[..., end:] = -torch.inf
    logits.scatter_add_(-1, target[..., None], torch.full((*positions, 1), float(p.margin)))
    target[torch.rand(positions) < p.ignored] = p.ignore_index
    target[: p.ignored_rows] = p.ignore_index
    weight = {"weight": Operand(0.25 + 2 * torch.rand(p.classes), "buffer", "A")} if p.weight else {}
    return {"input": logits.movedim(-1, 1).contiguous(), "target": target, **weight}


def reference(p: Profile, store: Store, input: Tensor, target: Tensor, weight: Tensor | None = None) -> Tensor:
    weight = torch.ones(p.classes, dtype=input.dtype) if weight is None else weight
    counted = target != p.ignore_index
    label = target * counted
    weighted = -log_probabilities(store, input.movedim(1, -1), -1) * weight
    picked = weighted.gather(-1, label[..., None])[..., 0]
    if p.label_smoothing:
        picked = (1 - p.label_smoothing) * picked + p.label_smoothing * weighted.mean(-1)
    losses = store(picked) * counted
    return losses.sum() / (weight[label] * counted).sum() if p.reduction == "mean" else reduce(losses, p.reduction)


def keywords(p: Profile, weight: Tensor | None) -> dict[str, Any]:
    chosen = {"ignore_index": p.ignore_index} if p.ignore_index != -100 else {}
    chosen |= {"label_smoothing": p.label_smoothing} if p.label_smoothing else {}
    return {"reduction": p.reduction, **chosen, **({} if weight is None else {"weight": weight})}


OP = Op(
    stock="torch.nn.functional:cross_entropy",
    inputs=inputs,
    reference=reference,
    call_function=lambda kernel, p, input, target, weight=None: kernel(input, target, **keywords(p, weight)),
    build_module=lambda kernel, p: kernel(**keywords(p, torch.ones(p.classes) if p.weight else None)),
    dtypes=DtypeRule(autocast=LOSS_POLICY, loss=True),
    sizes={"rows": 37, "classes": 50},
    options={"reduction": "mean", "ignore_index": -100, "label_smoothing": 0.0, "weight": False, "dims": 2},
    data={"mean": 0.0, "std": 2.0, "margin": 0, "ignored": 0.0, "masked": 0.0, "masked_end": 0.0, "ignored_rows": 0},
    everyday_data=["ignored"],
    severities={"many_rows": "at_scale"},
    size_ranges={"rows": (2, 66000, {"reduction": "none"}), "classes": (4, 262152, {"reduction": "none"})},
    bench_sizes={
        "small": {"rows": 256, "classes": 1000},
        "typical": {"rows": 32, "classes": 32000},
        "large": {"rows": 16, "classes": 128256},
    },
    profiles=[
        Profile("typical"),
        Profile("per_sample", reduction="none", rerun=True, finds="the upstream gradient read as a scalar"),
        Profile("sum", reduction="sum", ignore_index=3, ignored=0.3, finds="the reduction or ignore_index ignored"),
        Profile("ignored", ignored=0.3, finds="ignored rows counted in the mean, or given a gradient"),
        Profile("weighted", weight=True, ignored=0.2, finds="the mean not divided by the sum of the weights"),
        Profile("smoothed", label_smoothing=0.1, ignored=0.2, classes=7, finds="label smoothing misapplied"),
        Profile("smoothed_weighted", label_smoothing=0.2, weight=True, finds="label smoothing not weighted"),
        Profile("spatial", rows=7, dims=3, reduction="none", finds="classes taken from the last dimension"),
        Profile(
            "confident", std=1, margin=9, reduction="none", finds="logsumexp rounded, so that a small loss cancels"
        ),
        Profile("masked", rows=5, classes=2048, masked=0.75, reduction="none", finds="-inf turning into NaN"),
        Profile("negative", mean=-120, classes=3, finds="a maximum that starts at 0, or a block padded with 0"),
        Profile("extreme", mean=80, std=30, reduction="none", finds="exp overflowing, or a probability underflowing"),
        Profile(
            "many_classes",
            rows=4,
            classes=70001,
            std=0.001,
            reduction="none",
            finds="a ragged last block, or a row's sum kept in half precision",
        ),
        Profile("tall", rows=8192, classes=32, std=6, finds="the sum over the rows kept in half precision"),
        Profile("many_rows", rows=66000, classes=4, std=0.5, margin=1, finds="a 16-bit row count, or a count in fp16"),
        Profile(
            "masked_blocks",
            rows=2,
            classes=140003,
            masked=0.5,
            masked_end=0.25,
            reduction="none",
            may_be_refused=True,
            finds="a block that is wholly -inf",
        ),
        Profile(
            "ignored_blocks",
            rows=8300,
            classes=8,
            ignored_rows=8200,
            may_be_refused=True,
            finds="a block of rows that are all ignored, or a mean of the blocks' means",
        ),
        Profile("far_below", mean=-60000, std=256, reduction="none", finds="a finite number that stands for -inf"),
        Profile("far_above", mean=60000, std=256, reduction="none", finds="scores clamped, or overflowing fp16"),
    ],
)
