"""Each token's k best experts, best first, with their softmax or sigmoid scores. It returns (weights, ids).

`logits` is tokens × experts. The weights may be fp32, and any of several tied experts may be chosen.
"""

from typing import Any

import torch
from torch import Tensor

from conformance import DtypeRule, Op, Profile


def inputs(p: Profile) -> dict[str, Tensor]:
    logits = p.std * torch.randn(p.tokens, p.experts) + p.mean
    return {"logits": logits.round() if p.ties else logits}


def reference(p: Profile, logits: Tensor) -> dict[str, Tensor]:
    weights, ids = (logits.sigmoid() if p.scoring == "sigmoid" else logits.softmax(-1)).topk(min(p.k, p.experts))
    return {"weights": weights / weights.sum(-1, keepdim=True) if p.renormalize else weights, "ids": ids}


def call_function(kernel: Any, p: Profile, logits: Tensor) -> dict[str, Any]:
    options = {"scoring": p.scoring} if p.scoring != "softmax" else {}
    weights, ids = kernel(logits, min(p.k, p.experts), renormalize=p.renormalize, **options)
    return {"weights": weights, "ids": ids}


OP = Op(
    stock="conformance.cases.kernels.eager:top_k_routing",
    inputs=inputs,
    reference=reference,
    call_function=call_function,
    dtypes=DtypeRule(loss=True),  # routers keep their weights in fp32
    sizes={"tokens": 37, "experts": 16},
    options={"k": 2, "renormalize": True, "scoring": "softmax"},
    data={"mean": 0.0, "std": 1.0, "ties": False},
    everyday_data=["ties"],
    size_ranges={"tokens": (2, 66000), "experts": (4, 1032)},
    bench_sizes={
        "small": {"tokens": 64, "experts": 8},
        "typical": {"tokens": 4096, "experts": 64, "k": 8},
        "large": {"tokens": 8192, "experts": 256, "k": 8},
    },
    profiles=[
        Profile("typical"),
        Profile("plain", renormalize=False, finds="a softmax over the chosen experts alone"),
        Profile("top_1", k=1, renormalize=False, finds="a dimension of size one squeezed away"),
        Profile("ragged", experts=60, k=6, finds="padding that counts as an expert"),
        Profile("sigmoid", scoring="sigmoid", experts=64, k=8, may_be_refused=True, finds="scores rounded to half"),
        Profile("ties", ties=True, k=4, finds="one of several tied experts chosen twice"),
        Profile(
            "negative", experts=60, mean=-30, renormalize=False, finds="padding of 0 that goes through the softmax"
        ),
        Profile("sharp", std=20, k=4, finds="exp overflowing, or a chosen expert marked with 0 and chosen again"),
    ],
)
