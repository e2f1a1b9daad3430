"""Each token's cross-entropy, on every rank, from that rank's equal slice of the classes and the global targets."""

from typing import Any

import torch
from torch import Tensor

from conformance import DtypeRule, Op, Profile

from ._losses import LOSS_POLICY


def inputs(p: Profile) -> dict[str, Tensor]:
    classes = p.classes * p.world_size
    hidden = int(p.masked * classes)
    logits = p.mean + p.std * torch.randn(p.rows, classes) + p.slope * torch.linspace(-1, 1, classes)
    logits[:, :hidden] = -torch.inf
    target = torch.randint(hidden, classes, (p.rows,))
    edges = torch.arange(1, p.world_size + 1) * p.classes  # the first and the last class of a slice
    edges = torch.cat([edges - 1, edges % classes]).clamp(min=hidden)[: p.rows]
    target[: len(edges)] = edges
    logits[torch.arange(p.rows), target] += p.margin
    return {"input": logits, "target": target}


def reference(p: Profile, input: Tensor, target: Tensor) -> Tensor:
    surprise = -input.log_softmax(-1)
    losses = surprise.gather(-1, target[:, None])[:, 0]
    return losses.lerp(surprise.mean(-1), p.label_smoothing) if p.label_smoothing else losses


def call_function(kernel: Any, p: Profile, input: Tensor, target: Tensor) -> Any:
    smoothing = {"label_smoothing": p.label_smoothing} if p.label_smoothing else {}
    return kernel(input, target, torch.distributed.group.WORLD, **smoothing)


OP = Op(
    stock="conformance.cases.kernels.tensor_parallel:cross_entropy",
    inputs=inputs,
    reference=reference,
    call_function=call_function,
    shards={"input": 1},
    dtypes=DtypeRule(autocast=LOSS_POLICY, loss=True),
    sizes={"rows": 37, "classes": 25},
    options={"label_smoothing": 0.0},
    data={"mean": 0.0, "std": 2.0, "slope": 0, "masked": 0.0, "margin": 0},
    size_ranges={"rows": (2, 66000), "classes": (2, 66000)},
    profiles=[
        Profile("typical"),
        Profile(
            "smoothed",
            label_smoothing=0.1,
            classes=7,
            may_be_refused=True,
            finds="a slice's size or mean taken for the whole's",
        ),
        Profile("lopsided", slope=100, finds="a slice's maximum taken for the whole's, or exp overflowing"),
        Profile("masked", masked=0.55, finds="a slice that is wholly -inf"),
        Profile("confident", margin=11, std=0.5, finds="a probability near 1 rounded before 1 is taken from it"),
        Profile("negative", mean=-120, finds="a maximum that starts at 0, or a block padded with 0"),
        Profile("offset", mean=100.2, finds="logsumexp rounded, or reduced in half precision"),
        Profile("flat", rows=2, classes=70001, std=0.001, finds="a row's sum kept or reduced in half precision"),
        Profile("far_below", mean=-60000, std=256, finds="a finite number that stands for -inf"),
    ],
)
