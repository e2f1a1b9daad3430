"""Attention over a sequence of which each rank has an equal, contiguous part: batch × heads × tokens × size.

Its `torch` kernel needs CUDA, and has never been run.
"""

from typing import Any

import torch
from torch import Tensor

from conformance import DtypeRule, Op, Profile


def inputs(p: Profile) -> dict[str, Tensor]:
    tokens = p.tokens * p.world_size
    query, key, value = torch.randn(3, p.batch, p.heads, tokens, p.head_size)
    query, key = p.std * query, p.std * key
    if p.shift or p.slope:  # of a query's scores: all alike, or growing along the keys
        query[..., 0], key[..., 0] = 512, (p.shift + p.slope * torch.linspace(-1, 1, tokens)) / 512
    return {"query": query, "key": key, "value": value}


def reference(p: Profile, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    scores: Tensor = query @ key.mT * query.shape[-1] ** -0.5
    if p.is_causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -torch.inf)
    return scores.softmax(-1) @ value


def call_function(kernel: Any, p: Profile, query: Tensor, key: Tensor, value: Tensor) -> Any:
    return kernel(query, key, value, torch.distributed.group.WORLD, **{"is_causal": True} if p.is_causal else {})


OP = Op(
    stock="conformance.cases.kernels.tensor_parallel:ring_attention",
    inputs=inputs,
    reference=reference,
    call_function=call_function,
    shards={"query": 2, "key": 2, "value": 2, "output": 2},
    dtypes=DtypeRule(autocast={"cpu": "lower", "cuda": "lower", "xla": "lower"}),
    sizes={"batch": 2, "heads": 3, "tokens": 18, "head_size": 16},
    options={"is_causal": False},
    data={"std": 1.0, "shift": 0, "slope": 0},
    size_ranges={
        "batch": (1, 136, {"heads": 1}),
        "heads": (1, 136, {"batch": 1}),
        "tokens": (4, 136),
        "head_size": (8, 264),
    },
    profiles=[
        Profile("typical"),
        Profile(
            "causal", is_causal=True, rerun=True, finds="the causal mask not offset by the rank, or a part with no key"
        ),
        Profile("one_token", tokens=1, is_causal=True, finds="a dimension of size one squeezed away"),
        Profile(
            "blocks", batch=1, heads=1, tokens=259, is_causal=True, finds="a ragged block, or one beside the diagonal"
        ),
        Profile("sharp", std=6, head_size=64, finds="scores or their logsumexp rounded to half precision"),
        Profile(
            "lopsided", slope=400, finds="a part's maximum taken for the whole's, or exp overflowing as parts merge"
        ),
        Profile("far_below", shift=-245760, finds="a finite number that stands for minus infinity"),
    ],
)
