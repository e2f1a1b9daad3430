"""Attention within packed sequences, as flash_attn_varlen_func has it: a causal mask ends at each one's last key.

The tensors are tokens × heads × size, and the int32 offsets start at 0. A sequence may be empty, and `key` and `value`
may have fewer heads. A query that a causal mask hides all keys from gives zeros.
"""

import math
from typing import Any

import torch
from torch import Tensor

from conformance import DtypeRule, Op, Profile

from ._sums import cancelling


def inputs(p: Profile) -> dict[str, Tensor]:
    shares = torch.rand(p.sequences)
    shares[(p.sequences - 1) // 2] = 1
    if p.empty and p.sequences > 3:
        shares[0] = shares[-1] = shares[p.sequences // 2 + 1] = 0
    queries, keys = (shares * p.queries).ceil().int(), (shares * p.keys).ceil().int()
    query = p.std * torch.randn(int(queries.sum()), p.heads, p.head_size)
    key, value = torch.randn(2, int(keys.sum()), p.heads // math.gcd(p.heads, p.heads_per_key), p.head_size)
    key, value = p.std * key, p.mean + value
    if p.shift:  # of all of a query's scores alike
        query[..., 0], key[..., 0] = p.shift / 512, 512
    starts = [torch.nn.functional.pad(each.cumsum(0), (1, 0)).int() for each in (queries, keys)]
    return {"query": query, "key": key, "value": value, "cu_seqlens_q": starts[0], "cu_seqlens_k": starts[1]}


def padded(packed: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
    """As sequences × heads × tokens × size, with each token's distance from its sequence's end."""
    places = starts[:-1, None] + torch.arange(int(starts.diff().max()))
    to_end = starts[1:, None] - places
    return packed[places * (to_end > 0)].transpose(1, 2), to_end


def reference(
    p: Profile, query: Tensor, key: Tensor, value: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor
) -> Tensor:
    (q, q_to_end), (k, k_to_end), (v, _) = (
        padded(query, cu_seqlens_q),
        padded(key, cu_seqlens_k),
        padded(value, cu_seqlens_k),
    )
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    rows, columns = q_to_end[:, None, :, None], k_to_end[:, None, None]
    hidden = columns < (rows.clamp(min=1) if p.is_causal else 1)
    sees_nothing = hidden.all(-1, keepdim=True)  # such a query gives zeros
    weights: Tensor = (q @ k.mT * q.shape[-1] ** -0.5).masked_fill(hidden & ~sees_nothing, -torch.inf).softmax(-1)
    return (weights.masked_fill(sees_nothing, 0) @ v).transpose(1, 2)[q_to_end > 0]


def call_function(kernel: Any, p: Profile, **operands: Tensor) -> Any:
    packed = [operands[name] for name in ("query", "key", "value", "cu_seqlens_q", "cu_seqlens_k")]
    return kernel(*packed, **{"is_causal": True} if p.is_causal else {})


_SMALL: dict[str, Any] = {"sequences": 2, "heads": 1, "head_size": 8}
OP = Op(
    stock="conformance.cases.kernels.eager:varlen_attention",
    inputs=inputs,
    reference=reference,
    call_function=call_function,
    dtypes=DtypeRule(autocast={"cpu": "lower", "cuda": "lower", "xla": "lower"}),
    sizes={"sequences": 4, "heads": 3, "queries": 24, "keys": 24, "head_size": 16},
    options={"is_causal": False, "heads_per_key": 1},
    data={"mean": 0.0, "std": 1.0, "shift": 0, "empty": False},
    everyday_data=["empty"],
    size_ranges={
        "sequences": (2, 264, {"heads": 1}),
        "heads": (1, 136, {"sequences": 2}),
        "queries": (2, 66000),
        "keys": (2, 66000),
        "head_size": (8, 520),
    },
    bench_sizes={
        "small": {"sequences": 4, "heads": 4, "queries": 128, "keys": 128, "head_size": 64},
        "typical": {"sequences": 4, "heads": 4, "queries": 512, "keys": 512, "head_size": 64, "is_causal": True},
        "large": {"sequences": 2, "heads": 2, "queries": 1024, "keys": 1024, "head_size": 128, "is_causal": True},
    },
    profiles=[
        Profile("typical"),
        Profile("causal", is_causal=True, rerun=True, finds="the causal mask counted from the start of the pack"),
        Profile("cross", queries=9, keys=37, finds="the queries' offsets used for the keys"),
        Profile("causal_cross", is_causal=True, queries=9, keys=37, finds="the causal mask aligned to the first key"),
        Profile(
            "causal_few_keys", is_causal=True, keys=9, may_be_refused=True, finds="a query that comes before every key"
        ),
        Profile("decoding", is_causal=True, queries=1, keys=33, finds="a dimension of size one squeezed away"),
        Profile("empty", sequences=7, empty=True, finds="an empty sequence giving NaN, or moving its neighbours"),
        Profile(
            "grouped", heads=6, heads_per_key=2, is_causal=True, finds="query heads paired with the wrong key head"
        ),
        Profile(
            "blocks",
            **_SMALL,
            queries=300,
            keys=300,
            is_causal=True,
            finds="a block that reaches into the next sequence",
        ),
        Profile("sharp", std=6, head_size=64, finds="scores rounded to half precision, or exp overflowing"),
        Profile(
            "long", **_SMALL, queries=4, keys=8192, std=0.3, mean=1, finds="sums over the keys kept in half precision"
        ),
        Profile(
            "tall",
            **_SMALL,
            queries=8192,
            keys=4,
            upstream_mean=1,
            finds_in_backward="key and value gradients summed in half precision",
        ),
        Profile("far_below", shift=-245760, finds="a finite number that hides the other sequences"),
        Profile("far_above", shift=245760, finds="scores clamped, or overflowing fp16 before they are scaled"),
        cancelling("cancel_queries", sequences=1, heads=1, head_size=8, queries=8192, keys=4, std=0.3),
    ],
)
